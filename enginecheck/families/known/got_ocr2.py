"""GOT-OCR 2: Qwen2 with a vision tower."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="qwen2",
    others=("qwen2",),
    fixed={},
    inert=("image_seq_length",),
    tower=None,
    needs_text_config=True,
)
