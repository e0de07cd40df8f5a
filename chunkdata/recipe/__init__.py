"""Recipes: one YAML file with all that decides what the model sees, and nothing about hardware."""
