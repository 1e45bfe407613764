"""Pieces of text that every layer's messages use."""


def visible(text: str, keep: str = "") -> str:
    """`text` with a backslash escape for each control, format or surrogate character that is not in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str = "tensor") -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
