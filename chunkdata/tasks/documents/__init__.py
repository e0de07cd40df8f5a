"""From samples of text or ids to documents, for pretraining."""
