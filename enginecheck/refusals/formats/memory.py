"""A report's memory, in words."""

from enginecheck.refusals.report import Memory, Report
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import counted


def memory_in_words(report: Report) -> str:
    """What the model takes, or nothing if that is not known."""
    memory = report.memory
    if not memory:
        return ""
    sizes = {"weights": memory.weights, "cache": memory.cache, "working": memory.working}
    parts = {name: f"{name} {'up to ' * (name in memory.bounds)}{in_bytes(size)}" for name, size in sizes.items()}
    if memory.cache and memory.engine != "builtin":
        parts["cache"] += f" in {memory.kv_dtype}"
    if memory.reserved:
        parts["reserved"] = f"left unused {in_bytes(memory.reserved)}"
    devices = f" on each of {memory.devices:,} devices" * (memory.devices > 1)
    sessions = f" for {memory.sessions:,} sessions" * (memory.sessions > 1)
    text = f"{in_bytes(memory.total)}{devices}{sessions} at a context of {memory.context:,}"
    return " ".join([f"{text} ({', '.join(parts.values())}).", *_what_fits(memory)])


def _what_fits(memory: Memory) -> list[str]:
    if memory.longest_context is None:
        return []
    longest = memory.longest_context
    said = [f"The longest context that fits is {longest:,}." if longest else "No context fits."]
    if memory.most_sessions:
        said.append(f"There is room for {counted(memory.most_sessions, 'session')} of {memory.context:,}.")
    if memory.fewest_devices:
        said.append(f"It needs {counted(memory.fewest_devices, 'device')}.")
    elif memory.fewest_devices == 0:
        said.append("No number of devices is enough.")
    return said
