"""The headers of safetensors and GGUF, and the files that make up one checkpoint."""
