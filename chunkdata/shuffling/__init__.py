"""From chunks to blocks of rows, and the coordinates that say how far that has come."""
