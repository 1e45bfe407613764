"""Models that take their whole input in one step. Today these are the vision transformers."""
