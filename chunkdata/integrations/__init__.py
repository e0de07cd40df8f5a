"""Adapters for trainers, a module for each. `import chunkdata` loads none of them."""
