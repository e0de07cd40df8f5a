"""What else lies in a folder of data: indices, side files, clutter and held-out files."""
