"""The backend that runs each call in NumPy."""
