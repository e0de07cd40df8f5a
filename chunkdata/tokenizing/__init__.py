"""Tokenizers of any origin behind one interface, on a fast backend where it is exact."""
