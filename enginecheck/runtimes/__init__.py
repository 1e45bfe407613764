"""The engines behind targets: what each reads from a checkpoint, and what it will not load."""
