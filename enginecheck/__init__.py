"""Turn a checkpoint into a loaded engine, or into every reason why not."""
