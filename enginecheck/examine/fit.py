"""Whether a model fits an engine's devices, and how much would."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from enginecheck.examine.sizing import Sizing
from enginecheck.refusals import Limit, Memory, Program, Refusal
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import counted


def fit(sizing: Sizing) -> tuple[Memory | None, list[Refusal]]:
    """The memory for what the options ask, if it is known, and what is wrong with that."""
    options, limit = sizing.examined.options, sizing.limit
    context, sessions, devices = sizing.plan.context or 0, options.sessions, options.tensor_parallel
    refusals = sizing.unsplittable(devices)
    if options.kv_dtype not in (None, "auto", *sizing.kv_dtypes):
        types = ", ".join(sizing.kv_dtypes)
        why = f"{sizing.engine} cannot keep this model's cache in {options.kv_dtype}, only in {types}"
        refusals = [*refusals, Program(why, code="limit.kv-dtype", key="--kv-dtype")]
    if sessions > sizing.most_sessions:
        refusals = [*refusals, Limit("sessions", sizing.most_sessions, sessions, code="limit.sessions")]
    if refusals:
        return None, refusals  # any figure would be for something that was not asked
    if sizing.tensors is None:
        why = f"its memory cannot be estimated, so it cannot be held to the limit of {in_bytes(limit or 0)}"
        return None, [Program(why, code="limit.memory-unknown")] if limit else []
    memory = _memory(sizing, context, sessions, devices)
    if not limit:
        return memory, []

    def fits(context: int = context, sessions: int = sessions, devices: int = devices) -> bool:
        return _memory(sizing, context, sessions, devices).total <= limit

    enough = (n for n in range(1, sizing.most_devices + 1) if fits(devices=n) and not sizing.unsplittable(n))
    memory = replace(
        memory,
        longest_context=_largest(lambda n: fits(context=n), sizing.longest),
        most_sessions=_largest(lambda n: fits(sessions=n), sizing.most_sessions) if memory.cache else None,
        fewest_devices=next(enough, 0) if sizing.most_devices > 1 else None,
    )
    return memory, [] if memory.total <= limit else [_too_much(memory, limit)]


def _memory(sizing: Sizing, context: int, sessions: int, devices: int) -> Memory:
    load = context, sessions, devices
    parts = sizing.weights(devices), sizing.cache(*load), sizing.working(*load)
    return Memory(
        *parts,
        context,
        sizing.limit,
        sessions=sessions,
        devices=devices,
        reserved=-(-sum(parts) * (100 - sizing.budget) // sizing.budget),
        engine=sizing.engine,
        kv_dtype=sizing.kv_dtype,
        bounds=sizing.bounds(devices),
    )


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to `most` that fits, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda n: not fits(n))


def _too_much(memory: Memory, limit: int) -> Limit:
    longest = memory.longest_context
    detail = f"the longest context that fits is {longest:,}" if longest else "no context fits"
    if memory.sessions > 1:
        detail += f" for {counted(memory.sessions, 'session')}"
    changes = {"context": longest, "sessions": memory.most_sessions, "tensor-parallel": memory.fewest_devices}
    flags = " or ".join(f"`--{flag} {value}`" for flag, value in changes.items() if value)
    advice = f"Check and serve with {flags}. " * bool(flags)
    advice += "A smaller quantisation or a smaller model takes less memory."
    return Limit("memory", limit, memory.total, code="limit.memory", detail=detail, advice=advice)
