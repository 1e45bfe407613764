"""The runtime `vllm`, which is all in its target's tables."""

from enginecheck.runtimes.measured.runtime import MeasuredRuntime

create = MeasuredRuntime
