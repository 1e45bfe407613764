"""`targets measure`: runs tiny checkpoints of each family in an engine, and writes what it reads as tables."""
