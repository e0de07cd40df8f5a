"""Paths, ranged reads and codecs."""
