"""Checkpoints on web servers and on the hub. Imported only for such a source, since HTTP libraries are slow to load."""
