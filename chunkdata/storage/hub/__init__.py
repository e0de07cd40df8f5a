"""The Hugging Face Hub. Its client is slow to import, so these are imported when needed."""
