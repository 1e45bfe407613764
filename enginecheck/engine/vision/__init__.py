"""Vision transformers: their engine, their images, and pointers to their weights."""
