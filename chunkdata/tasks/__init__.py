"""Tasks: from samples to rows."""
