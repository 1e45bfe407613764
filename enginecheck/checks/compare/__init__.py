"""Two checkpoints side by side: their programs, their text and their weights."""
