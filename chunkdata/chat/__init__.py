"""Sample shapes, and renderers that turn conversations into ids and masks."""
