"""What `--gpu` and `--kv-dtype` take."""

import re
from typing import NamedTuple

# NVIDIA's compute capabilities, times ten.
_GPUS = {
    60: "P100",
    61: "P4 P40 GTX1060 GTX1070 GTX1080",
    70: "V100",
    75: "T4 RTX2060 RTX2070 RTX2080",
    80: "A30 A100 A800",
    86: "A2 A10 A10G A16 A40 A2000 A4000 A4500 A5000 A5500 A6000 RTX3050 RTX3060 RTX3070 RTX3080 RTX3090",
    89: "L4 L20 L40 L40S RTX4060 RTX4070 RTX4080 RTX4090 RTX4000ADA RTX5000ADA RTX6000ADA",
    90: "H20 H100 H200 H800 GH200",
    100: "B100 B200 GB200",
    103: "B300 GB300",
    120: "RTX5060 RTX5070 RTX5080 RTX5090 RTXPRO6000",
    121: "GB10",
}
_CAPABILITY = r"(\d{1,2})\.(\d)|SM_?(\d{1,2})(\d)A?|([5-9]|1[0-2])()"

# Each type that some engine's cache takes, under one name, with its other spellings.
_KV_DTYPES = {
    "auto": (),
    "f32": ("float32", "fp32"),
    "f16": ("float16", "fp16", "half"),
    "bf16": ("bfloat16",),
    "fp8": ("fp8_e4m3",),
    **dict.fromkeys(("fp8_e5m2", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "int8", "int4"), ()),
}


class Gpu(NamedTuple):
    """An NVIDIA GPU. `capability` is ten times its compute capability."""

    name: str
    capability: int


def parse_gpu(gpu: object) -> Gpu:
    """A GPU from a name such as "H100" or "NVIDIA A100-SXM4-80GB", or a capability such as 8.9 or "sm_89"."""
    name = str(gpu).strip()[:100]
    if match := re.fullmatch(_CAPABILITY, name.upper()):
        major, minor = [part for part in match.groups() if part is not None]
        return Gpu(f"{int(major)}.{minor or 0}", int(major) * 10 + int(minor or 0))
    words = re.findall(r"[A-Z0-9]+", name.upper())
    runs = {"".join(words[start : start + count]) for start in range(len(words)) for count in (1, 2, 3)}
    runs |= {f"RTX{word}" for word in words if len(words) == 1}
    found = {capability for capability, names in _GPUS.items() if runs.intersection(names.split())}
    if len(found) != 1:
        raise ValueError(f"{name!r} is no GPU that enginecheck knows: give its compute capability, such as 8.9")
    return Gpu(name, found.pop())


def parse_kv_dtype(name: object) -> str:
    """The one name of a cache's type: "float16", "fp16" and "F16" all give "f16"."""
    spelled = str(name).strip().lower()
    for dtype, others in _KV_DTYPES.items():
        if spelled in (dtype, *others):
            return dtype
    raise ValueError(f"{spelled[:100]!r} is no type of KV cache: give one of {', '.join(_KV_DTYPES)}")
