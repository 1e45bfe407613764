"""Where a checkpoint's files are: on this machine, in Ollama's store, on the hub or on a web server."""
