"""Two things side by side: programs, tokenizers, weights or logits."""
