"""The `chunkdata` command."""
