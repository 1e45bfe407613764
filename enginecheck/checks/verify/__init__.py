"""`verify`: run two computations of a model on the same tokens, and measure how far they are apart."""
