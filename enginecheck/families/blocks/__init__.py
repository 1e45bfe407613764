"""The pieces that families are composed of. Each traces one part of a forward pass, in both spellings."""
