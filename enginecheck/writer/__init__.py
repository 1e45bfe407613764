"""Checkpoints that are yet to be written, and writing them whole or not at all."""
