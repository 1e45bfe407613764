"""Every family at its real size passes `--strict`, with the tensors that transformers and its publisher save.

Set ENGINECHECK_TEST_CONFIGS to a folder of published `config.json` files, under any names, to try those as well.
"""

import json
import os
from pathlib import Path

import pytest

from enginecheck.families import FAMILIES

pytestmark = pytest.mark.oracle

FOLDER = os.environ.get("ENGINECHECK_TEST_CONFIGS")
PUBLISHED = sorted(Path(FOLDER).glob("*.json")) if FOLDER else []
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QUANTISED = {"qwen3": FP8, "deepseek_v3": FP8, "gpt_oss": {"quant_method": "mxfp4"}}


@pytest.mark.parametrize("source", [*FAMILIES, *PUBLISHED], ids=lambda source: getattr(source, "stem", source))
def test_a_sparse_checkpoint_passes_strict(source):
    from tests.oracle import real_size

    if source in FAMILIES:
        config = real_size.default_config(source)
        config |= {"quantization_config": QUANTISED[source]} if source in QUANTISED else {}
    else:
        config = json.loads(source.read_text())
    assert real_size.objections(config) == []
