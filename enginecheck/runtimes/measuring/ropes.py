"""The changes to a config's rope: each kind of scaling, its optional keys, and both spellings."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from enginecheck.runtimes.measured.settings import ABSENT, BESIDE_BLOCKS, LIMIT, ORIGINAL, KeyPath, Values, rope_kind

Change = dict[KeyPath, Any]
"""Values by their paths in a config. A block comes before the keys in it."""

_THRESHOLD = 24  # tokens: the input passes it
# Under 2 pi x beta_fast = 201 positions, YaRN's ramp starts at the first pair whatever beta_fast is.
_KINDS: Mapping[str, Values] = {
    "yarn": {"factor": 5.0, ORIGINAL: 320},
    "linear": {"factor": 3.0},
    "llama3": {"factor": 6.0, "low_freq_factor": 1.5, "high_freq_factor": 5.0, ORIGINAL: 48},
    "dynamic": {"factor": 5.0},
    "longrope": {"factor": 3.0, ORIGINAL: _THRESHOLD},
}
_OPTIONS: Mapping[str, list[Values]] = {
    "yarn": [
        *({"beta_fast": 5.0}, {"beta_slow": 4.0}, {"truncate": False}),
        *({"mscale": 3.0, "mscale_all_dim": 0.7}, {"attention_factor": 1.6}, {"truncate": True}),
    ],
    "longrope": [{"factor": 3.0}, {"factor": ABSENT}, {ORIGINAL: _THRESHOLD}],
}
_ODD_THETA = 0.07  # of the usual one


class Ropes:
    """`block` is a seed's `rope_parameters`. `older` has the names of its keys in transformers 4, where they differ."""

    def __init__(self, section: Values, start: KeyPath, older: Mapping[str, str]) -> None:
        self._section, self._start, self._older = section, start, older
        self._block = section["rope_parameters"]
        self._by_layer = rope_kind(self._block) == "by-layer"
        self._full = self._block.get("full_attention", {}) if self._by_layer else self._block
        self._kept = {key: value for key, value in self._full.items() if key.startswith("mrope")}
        self._beside = {key: self._full[key] for key in BESIDE_BLOCKS if key in self._full}

    def spelled(self, newer: bool, scaling: Values | None = None, theta: float = 1) -> Change:
        """The seed's rope in one spelling, with another `scaling` or a multiple of its `theta`."""
        if scaling is None:
            scaling = {key: value for key, value in self._full.items() if key not in BESIDE_BLOCKS}
        beside = {key: value * theta if key == "rope_theta" else value for key, value in self._beside.items()}
        local = self._block.get("sliding_attention", {}) if self._by_layer else {}
        local = {key: value * theta if key == "rope_theta" else value for key, value in local.items()}
        keys = dict.fromkeys(
            (*(self._older.get(key, key) for key in beside), "rope_scaling", "rope_parameters"), ABSENT
        )
        if newer:
            block = {**self._kept, **scaling, **beside}
            keys |= {"rope_parameters": {"full_attention": block, "sliding_attention": local} if local else block}
            keys |= {key: self._section[key] for key in BESIDE_BLOCKS[1:] if key in self._section}
        else:
            keys |= {self._older.get(key, key): value for key, value in beside.items()}
            if rope_kind(scaling) != "default" or self._kept:
                keys["rope_scaling"] = {**self._kept, **scaling, "type": rope_kind(scaling)}
        if local and local["rope_theta"] != beside["rope_theta"]:
            keys["rope_local_base_freq"] = ABSENT if newer else local["rope_theta"]
        return {(*self._start, key): value for key, value in keys.items()}

    def other_spelling(self, newer: bool) -> Change:
        """With a theta that no engine has for a default."""
        return self.spelled(newer, theta=_ODD_THETA)

    def scaled(self, kind: str, pairs: int, newer: bool) -> Change:
        """One kind of scaling, with only the keys that it needs."""
        block = {"rope_type": kind, **_KINDS.get(kind, {})}
        if kind == rope_kind(self._full):  # the seed's own, with the keys that are published with it
            block = {key: value for key, value in self._full.items() if key not in BESIDE_BLOCKS}
        if kind == "longrope":
            block["short_factor"] = [1.2 + 0.1 * index for index in range(pairs)]
            block["long_factor"] = [3.0 + 0.7 * index for index in range(pairs)]
        change = self.spelled(newer, block)
        if kind == "dynamic":
            change[*self._start, LIMIT] = _THRESHOLD
        if ORIGINAL in self._section and ORIGINAL in block:
            change[*self._start, ORIGINAL] = block[ORIGINAL]
            if not newer:  # as Phi-3 is published
                change[self.name(newer)] = {
                    "type": kind,
                    **{key: block[key] for key in block if key.endswith("_factor")},
                }
        return change

    def kinds(self, pairs: int, newer: bool, kinds: Collection[str]) -> Iterator[Change]:
        """These kinds of scaling, and none."""
        return (self.scaled(kind, pairs, newer) for kind in (*kinds, "default"))

    def name(self, newer: bool) -> KeyPath:
        """The path of the block that has the scaling."""
        inner = ("full_attention",) if newer and self._by_layer else ()
        return *self._start, "rope_parameters" if newer else "rope_scaling", *inner

    def refinements(self, working: Collection[str], pairs: int, newer: bool) -> Iterator[Change]:
        """For the kinds that the engine computes: their optional keys, and each name for the kind alone."""
        block = self.name(newer)
        older_kinds = [each for each in _KINDS if each in working and each != "llama3"]
        for kind in [*older_kinds[:1], *["llama3"] * ("llama3" in working)]:
            scaled = self.scaled(kind, pairs, newer)
            yield scaled | {(*block, "type"): kind, (*block, "rope_type"): kind}
            if not newer:
                yield scaled | {(*block, "type"): kind, (*block, "rope_type"): ABSENT}
            yield scaled | {(*block, "type"): ABSENT, (*block, "rope_type"): kind}
        for kind in filter(working.__contains__, _OPTIONS):
            scaled = self.scaled(kind, pairs, newer)
            yield from (scaled | {(*block, key): value for key, value in each.items()} for each in _OPTIONS[kind])
