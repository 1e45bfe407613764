"""The vision transformers, one module for each `model_type`. `registry.VISION` lists them."""
