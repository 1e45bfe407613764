"""llama.cpp: whether it loads a GGUF, and whether conversion keeps a safetensors model."""
