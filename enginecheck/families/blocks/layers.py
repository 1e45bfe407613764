"""What kind each layer is, in a model whose layers differ."""

from collections.abc import Sequence

from enginecheck.families.builder import Builder

FULL, SLIDING, CHUNKED, LINEAR = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
_LEGACY = {"attention": FULL, "mamba": LINEAR}


def layer_type(m: Builder, default: str, allowed: Sequence[str] = (FULL, SLIDING), key: str = "layer_types") -> str:
    """The current layer's entry in `layer_types`, or `default` if the config has no such list."""
    if m.gguf or m.config.get(key) is None:
        return default
    found = m.config.items(key, m.depth)[m.layer]
    found = _LEGACY.get(found, found) if isinstance(found, str) else found
    if found not in allowed:
        raise m.config.invalid(key, f"a list of {' and '.join(allowed)}")
    return str(found)


def slides(m: Builder, period: int) -> bool:
    """Whether the current layer has a window, in a family where by default all but the last of each `period` have."""
    if m.gguf and m.config.given("sliding_window_pattern"):
        if not isinstance(m.config.get("sliding_window_pattern"), int):
            return bool(m.config.items("sliding_window_pattern", m.depth)[m.layer])
        period = m.config.count("sliding_window_pattern")
    return layer_type(m, SLIDING if not period or (m.layer + 1) % period else FULL) == SLIDING


def window_if(m: Builder, sliding: bool) -> int | None:
    """The window of a layer that slides, and None for one that does not."""
    m.config.get("sliding_window")  # read either way: a config may name a window that no layer has
    return m.config.size("sliding_window") if sliding else None


def patterned_window(m: Builder, period: int) -> int | None:
    """The current layer's window by `slides`, in a family whose GGUF has no windows if it states none."""
    sliding = slides(m, period)
    return window_if(m, sliding and not (m.gguf and m.config.count("sliding_window") == 0))
