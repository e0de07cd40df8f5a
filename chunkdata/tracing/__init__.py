"""Looking up a run afterwards: what a step held, and at which steps a document was seen."""
