"""The encoder-decoders, one file for each `model_type`. The decoder is the main stream, and the encoder a part."""
