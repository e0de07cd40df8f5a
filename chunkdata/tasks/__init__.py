"""Tasks: from samples to rows, and from rows to batches."""
