"""One stream: from a position, through chunks, windows and blocks, to rows."""
