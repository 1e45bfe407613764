"""SmolLM2-135M-Instruct against live transformers."""

from pydoc_data.topics import topics

import pytest

import enginecheck
from tests import support

pytestmark = pytest.mark.oracle
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"][:4000])["input_ids"][:384]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(torch.tensor([ids])).logits
    return ids, logits[0].numpy()


def test_the_stock_checkpoint_has_no_warning():
    for target in ("builtin", "minimal"):
        report = enginecheck.check(MODEL, target, deep=True)
        assert (report.refusals, report.warnings) == ((), ())


@pytest.mark.parametrize("backend", support.BACKENDS)
def test_logits_over_real_text(reference, backend):
    ids, want = reference
    assert len(ids) == 384
    with enginecheck.load(MODEL, backend) as engine:
        assert support.relative_error(engine.logits(ids), want) < 1e-4
        assert support.relative_error(support.decode(engine, ids, 380), want[379:]) < 1e-4


def test_it_answers():
    with enginecheck.load(MODEL, "native") as engine:
        assert "Paris" in "".join(engine.generate("What is the capital of France?", max_tokens=12))
