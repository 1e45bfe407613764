"""The backend that replays a step in a C library."""
