"""Ids and masks from any Jinja chat template."""
