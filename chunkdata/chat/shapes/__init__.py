"""What a row means: its fields, messages and pairs, brought into one sample type."""
