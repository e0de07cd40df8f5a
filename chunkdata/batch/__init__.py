"""From rows to a batch: the segment table, what travels in it, and the tensors made from it."""
