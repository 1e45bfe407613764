"""Which formats of weights an engine computes, measured on a Llama."""

from enginecheck.loader.formats.types import DECODABLE, GGML_BLOCKS
from enginecheck.runtimes.measuring.changes import applied
from enginecheck.runtimes.measuring.conversions import converted
from enginecheck.runtimes.measuring.families import seed_ropes, seeds
from enginecheck.runtimes.measuring.runs import MeasuredEngine
from enginecheck.runtimes.measuring.tiny import LAYOUT, Tiny
from enginecheck.runtimes.twins import NoTwin

_FLOATS = ("F32", "F16", "BF16")
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # a row of whole blocks


def measure_formats(engine: MeasuredEngine, container: str) -> list[str]:
    """Those in which it gives the right logits. Raises EngineError."""
    seed = seeds()["llama"][0]
    ropes = seed_ropes(seed)
    config = {**applied(seed.config, [ropes.spelled(newer=False)] if ropes else []), **_WIDE}
    plan = (converted(config) or {}) if container == "gguf" else config
    found = []
    for format in (*_FLOATS, *(sorted(DECODABLE.intersection(GGML_BLOCKS)) if container == "gguf" else ())):
        tiny = Tiny({**plan, LAYOUT: {**plan.get(LAYOUT, {}), "format": format}})
        try:
            if engine.run(tiny).distance(tiny.plan.graph) <= 1:
                found.append(format)
        except NoTwin:  # there is no way to draw random weights in it
            continue
    return found
