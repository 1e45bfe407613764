"""The verdict, and what builds on it."""
