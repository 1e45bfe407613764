"""Tokenizers, chat templates and stop tokens, and their checks."""
