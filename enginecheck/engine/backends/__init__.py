"""What runs the kernel calls: NumPy, a C library, or CUDA."""
