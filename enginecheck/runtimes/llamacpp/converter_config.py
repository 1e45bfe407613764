"""config.json as llama.cpp's converter sees it: through transformers, which fills in defaults and merges rope keys."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.family import Family, Wrapper
from enginecheck.families.registry import declaration, text_family
from enginecheck.refusals import Program
from enginecheck.runtimes.runtime import OTHER_ENGINE, ReadError

# transformers moves these into the rope block, or into other keys, before the converter can look for them.
_CONSUMED = ("rope_theta", "rope_scaling", "rope_parameters", "rotary_pct")
_NEEDS_ORIGINAL = ("llama3", "yarn", "longrope")
CORRECT = "Correct `KEY` in config.json."
ORIGINAL = "original_max_position_embeddings"


class Unconvertible(ReadError):
    """The converter would stop. `key` is the config key, tensor or file behind it."""

    def __init__(self, key: str, why: str, advice: str = OTHER_ENGINE) -> None:
        why = f"llama.cpp's converter would fail: {why}"
        super().__init__(Program(why, code="llamacpp.converter", key=key, advice=advice))


def _block(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}


class ConverterConfig:
    """The text model's keys, merged over its wrapper's. `rope` is the rope block of the full-attention layers."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        found, inner = declaration(config["model_type"]), _block(config.get("text_config"))
        self.prefix, self.model_type = "", config["model_type"]
        if isinstance(found, Wrapper):
            self.prefix = "" if found.flat and config.get("text_config") is None else "text_config."
            self.model_type = inner.get("model_type", found.text) if found.others else found.text
        self.family: Family = (found.own if isinstance(found, Wrapper) else None) or text_family(self.model_type)
        self.given = inner if self.prefix else dict(config)
        aliases = self.family.aliases
        if self.family.section:
            self.given = dict(self.family.section(self.given)[0])
        own = {**self.family.defaults, **self.given}
        own |= {aliases[key]: value for key, value in self.given.items() if key in aliases}
        self.rope_key = "rope_scaling" if own.get("rope_scaling") else "rope_parameters"
        self.rope, self.local_rope = self._ropes(own)
        consumed = (*aliases, *_CONSUMED[: 4 if "rotary_pct" in self.family.defaults else 3])
        self.values = {key: value for key, value in {**config, **own}.items() if key not in consumed}
        if "n_embed" in self.family.defaults and own["n_embed"] is not None:  # an old name, which wins
            self.values["hidden_size"] = own["n_embed"]
        if self.values.get("num_key_value_heads", 0) is None:
            self.values["num_key_value_heads"] = own.get("num_attention_heads")
        self.last = "model_type"  # the key that was read last, which is the one to blame for a failure
        if config["model_type"] == "kimi_k2":  # transformers has no config class for it
            self.read_as_stored()

    def _ropes(self, own: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        defaults, local = self.family.defaults, {}
        old, new = (
            _block(own.get("rope_scaling")),
            _block(own.get("rope_parameters") or defaults.get("rope_parameters")),
        )
        thetas = {"gemma3_text": own.get("rope_local_base_freq"), "olmo3": defaults.get("rope_theta")}
        if self.model_type in thetas:
            rope = (_block(new.get(FULL)) or {"rope_type": "default"}) | old
            local = {"rope_theta": thetas[self.model_type]} | _block(new.get(SLIDING))
        elif FULL in (rope := old or new) or SLIDING in rope:
            rope, local = _block(rope.get(FULL)), _block(rope.get(SLIDING))
        else:
            local = {"rope_theta": own.get("rope_local_base_freq")}
        rope.setdefault("rope_theta", own.get(self.family.keys.get("rope_theta", "rope_theta"), 10000.0))
        rope.setdefault("rope_type", rope.get("type", "default"))
        if own.get("partial_rotary_factor") is not None:
            rope.setdefault("partial_rotary_factor", own["partial_rotary_factor"])
        if self.model_type == "phi3" and rope["rope_type"] in ("su", "yarn"):
            rope["rope_type"] = "longrope"
        scaled = rope["rope_type"] in _NEEDS_ORIGINAL
        # Where the config class does not declare it, a top-level value reaches the model and not the converter.
        if ORIGINAL in defaults and (scaled or ORIGINAL not in rope):
            rope[ORIGINAL] = own[ORIGINAL]
        if scaled:
            rope.setdefault(ORIGINAL, own.get("max_position_embeddings"))
        return rope, local

    def read_as_stored(self) -> None:
        """For a class that opens config.json itself, so that transformers neither fills in nor merges anything."""
        self.values = dict(self.given)
        self.rope_key = "rope_parameters" if "rope_parameters" in self.given else "rope_scaling"
        outside = {key: self.given[key] for key in ("rope_theta", ORIGINAL) if self.given.get(key) is not None}
        self.rope = outside | _block(self.given.get(self.rope_key))
        self.rope.setdefault("rope_type", self.rope.get("type"))
        if self.rope["rope_type"] == "yarn":
            self.need(f"rope.{ORIGINAL}")

    def path(self, key: str) -> str:
        """A key as the checkpoint spells it."""
        return self.prefix + key

    def get(self, *keys: str) -> Any:
        """The value of the first of these keys that is present. "rope.<key>" is in the rope block."""
        for key in keys:
            table, name = (self.rope, key[5:]) if key.startswith("rope.") else (self.values, key)
            if name in table or key == keys[-1]:
                key = key if name in table else keys[0]
                self.last = self.path(key.replace("rope.", f"{self.rope_key}.", 1))
                return table.get(name)
        return None

    def need(self, *keys: str) -> Any:
        """As `get`, for a value that the converter cannot do without."""
        value = self.get(*keys)
        if value is None:
            key = self.last.removeprefix(self.prefix)
            if key in self.family.aliases or (key in _CONSUMED and key in self.family.defaults):
                raise Unconvertible(self.last, f"it needs {key}, which transformers 5 drops as it loads this config")
            null = key in self.given
            raise Unconvertible(self.last, f"{self.last} is null" if null else f"config.json has no {self.last}")
        return value

    @property
    def depth(self) -> int:
        """The number of layers."""
        return int(self.need("n_layers", "num_hidden_layers", "n_layer", "num_layers"))

    @property
    def default_head(self) -> int:
        """hidden_size / num_attention_heads."""
        return int(self.need("hidden_size") // self.need("num_attention_heads"))

    @property
    def head(self) -> int:
        """`head_dim`, or else the default."""
        return int(self.get("head_dim") or self.default_head)

    def rotary_factor(self, default: float) -> float:
        """The share of a head that is rotated."""
        factor = self.get("rope.partial_rotary_factor")
        return default if factor is None else float(factor)

    def layer_kinds(self, period: int, usual: str = SLIDING) -> list[str]:
        """`layer_types`, or transformers' default: every `period`th layer has full attention."""
        listed = self.get("layer_types")
        return list(listed or (usual if (layer + 1) % period else FULL for layer in range(self.depth)))
