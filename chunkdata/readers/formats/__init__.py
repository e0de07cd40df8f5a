"""The built-in file formats, which `registry.py` lists, and their parts."""
