"""The backend that runs on an NVIDIA GPU, through CuPy."""
