"""One module for each `model_type`, with a `FAMILY` in it. The file name is what registers it."""
