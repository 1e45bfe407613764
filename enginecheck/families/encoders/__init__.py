"""The text encoders, one file for each `model_type`."""
