"""What every stage uses: checks, counts, hashes and array types."""
