"""How vLLM is probed."""

import sys
from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

RUNNER = Runner(
    name="vLLM",
    script=Path(__file__).with_name("script.py"),
    install="Install it with `pip install vllm`, which needs a GPU, and name that environment's Python with --python.",
    environment={
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DO_NOT_TRACK": "1",
        "VLLM_USE_MODELSCOPE": "0",
        "VLLM_HOST_IP": "127.0.0.1",  # without it, vLLM finds its address by a socket to a public one
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CONFIGURE_LOGGING": "0",  # it takes a second a model
        "TORCHDYNAMO_DISABLE": "1",
    },
    tasks=("embed", "classify"),
    unchecked=("vLLM's compiled graphs and tensor parallelism",),
)
