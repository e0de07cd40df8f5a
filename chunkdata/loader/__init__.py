"""All streams of all ranks: from their rows to steps, batches and the state."""
