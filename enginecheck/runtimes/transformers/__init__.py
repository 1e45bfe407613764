"""transformers, of any version."""
