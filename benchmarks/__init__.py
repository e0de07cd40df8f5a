"""chunkdata beside its peers. Run `make bench`, or one section as `python -m benchmarks.NAME`."""
