"""Whole models' gradients."""

import numpy as np
import pytest

from enginecheck import Tape, backward, interpret
from tests.repair.distill.models import model
from tests.support import fixture, recorded, relative_error

DENSE = ["llama", "llama-tied", "llama-yarn", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "phi3", "qwen3", "cohere2"]
DENSE += ["olmo2", "granite", "starcoder2-window", "ministral3", "glm4", "bloom"]


def gradients(graph, values):
    tape = Tape()
    out_grad = np.random.default_rng(0).normal(size=interpret(graph, values, tape).shape)
    return out_grad, backward(tape, out_grad)


@pytest.mark.parametrize(("name", "spelling"), [*((name, "safetensors") for name in DENSE), ("llama", "gguf")])
def test_against_differences(name, spelling):
    source, random = model(name, spelling), np.random.default_rng(1)
    weights = {key: source.weights[key].astype(np.float64) for key in source.graph.weights}
    ids = {"ids": np.array(recorded(name).ids)}
    out_grad, grads = gradients(source.graph, weights | ids)
    moves = {key: random.normal(size=each.shape) * 1e-7 for key, each in weights.items()}
    up, down = (
        interpret(source.graph, {key: weights[key] + sign * moves[key] for key in weights} | ids) for sign in (1, -1)
    )
    slope = sum((grads[key] * moves[key]).sum() for key in weights)
    assert slope == pytest.approx(((up - down) * out_grad).sum() / 2, rel=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("name", DENSE)
def test_against_torch(name):
    import torch
    import transformers

    source, ids = model(name, "safetensors"), recorded(name).ids
    out_grad, grads = gradients(source.graph, source.weights | {"ids": np.array(ids)})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        fixture(name).parent, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    theirs.get_input_embeddings().padding_idx = None  # torch would leave that row's gradient out
    theirs(torch.tensor([ids])).logits[0].backward(torch.tensor(out_grad, dtype=torch.float32))
    # transformers renames some tensors as it loads them, so they are paired by their values.
    wanted = {each.detach().numpy().tobytes(): each.grad.numpy() for each in theirs.parameters()}
    assert len(wanted) == len(grads)
    for key, grad in grads.items():
        want = wanted[source.weights[key].tobytes()]
        assert grad.dtype == np.float32
        # Without rope a key's bias has no effect, and its gradient is rounding alone.
        assert relative_error(grad, want) < 1e-4 or max(abs(grad).max(), abs(want).max()) < 1e-5, key
