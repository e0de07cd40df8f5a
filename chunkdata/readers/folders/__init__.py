"""Which files of a folder are data (`choosing.py`), and what the others say of them."""
