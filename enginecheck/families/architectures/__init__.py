"""One file for each GGUF `general.architecture`, named after it, with `_` for `-`."""
