"""What a model needs to keep packed documents apart, as swept or probed."""
