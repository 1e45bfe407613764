"""The engine of encoder-decoders: text to text, classes from a decoder, and speech to text."""
