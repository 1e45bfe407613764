"""GGUF files in Ollama's own spellings, which Ollama translates as it loads them and llama.cpp does not.

The facts are those of `llama/compat/` in Ollama's source, and of the Go engine of Ollama 0.24.
"""
