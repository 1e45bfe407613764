"""GPUs as people and nvidia-smi name them. The capabilities are from NVIDIA's table."""

import pytest

from enginecheck.examine.devices import parse_gpu

GPUS = {
    70: ["Tesla V100-SXM2-16GB"],
    75: ["t4", "sm_75", "GeForce RTX 2080 Ti"],
    80: ["NVIDIA A100-SXM4-80GB", "a100 ", "8", 8, "8.0", "A100-80G"],
    86: ["A10G", "A10", "RTX A6000", "rtx3090", 8.6],
    89: ["L4", "L40S", "4090", "NVIDIA RTX 6000 Ada Generation"],
    90: ["NVIDIA H100 80GB HBM3", "sm_90a", "H20"],
    100: ["B200", 10.0, "sm100"],
    120: ["RTX 5090", "RTX PRO 6000 Blackwell", "12.0"],
}


@pytest.mark.parametrize(("name", "capability"), [(name, number) for number, names in GPUS.items() for name in names])
def test_a_gpu(name, capability):
    assert parse_gpu(name).capability == parse_gpu(parse_gpu(name).name).capability == capability


@pytest.mark.parametrize("name", ["", "MI300X", "RTX 6000", "A100 or H100", "80", True, "nan"])
def test_what_is_no_gpu(name):
    with pytest.raises(ValueError, match="compute capability"):
        parse_gpu(name)
