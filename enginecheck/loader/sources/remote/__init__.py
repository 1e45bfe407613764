"""Checkpoints on web servers, the hub and object stores. Imported only for those, since HTTP libraries load slowly."""
