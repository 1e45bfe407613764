"""Weight formats: their sizes, the quantisation schemes of safetensors, and decoding. Importing this needs no numpy."""
