"""Which checkpoints there are: in a tree, among some sources, or behind some changed files."""
