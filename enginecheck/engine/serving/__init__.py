"""Requests that share steps: `complete`, `stream` and `generate`, their scheduler and its prefix cache."""
