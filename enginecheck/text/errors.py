"""The error of this package."""


class TextError(ValueError):
    """Text cannot go in or out: the tokenizer, the chat template or the prompt is unusable. Token ids still work."""
