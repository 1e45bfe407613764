"""Phi-3's `generate` drops its cache when the length passes the original context, so that each step is one pass."""

import numpy as np
import pytest

from enginecheck import ContextFull, load
from tests import support
from tests.support import copy_safetensors, fixture, recorded, relative_error

NAME, ORIGINAL = "phi3-longrope", 16
PROMPT = "What is the"
WANT = recorded(NAME)

pytestmark = pytest.mark.parametrize("backend", support.BACKENDS)


def generated(length):
    """What transformers' `generate` gave after so many of the recorded ids."""
    return WANT.decoded[length - WANT.prefix]


@pytest.mark.parametrize("lengths", [(10, 16, 17, 28), (15, 18), (16, 28), (17, 18), (9, 12, 20, 21)])
def test_any_feed_may_cross(backend, lengths):
    with load(fixture(NAME), backend) as engine:
        session = engine.session()
        for length in lengths:
            assert relative_error(session.feed(WANT.ids[session.length : length]), generated(length)) < 1e-4
            assert session.length == length
    assert relative_error(generated(lengths[-1]), WANT.logits[lengths[-1] - 1]) < 1e-5


def test_sessions_fed_together_cross_each_in_its_own_step(backend):
    with load(fixture(NAME), backend) as engine:
        sessions = [engine.session() for _ in range(12)]
        engine.feed_many([(each, WANT.ids[: 13 + index // 3]) for index, each in enumerate(sessions)])
        for _ in range(6):
            got = engine.feed_many({each: [WANT.ids[each.length]] for each in sessions})
            assert relative_error(got, [generated(each.length) for each in sessions]) < 1e-4


def test_a_refused_feed_does_not_cross(backend):
    with load(fixture(NAME), backend, context=20) as engine:
        session = engine.session()
        session.feed(WANT.ids[:12])
        with pytest.raises(ContextFull):
            session.feed([1] * 9)
        for length in (13, 20):
            assert relative_error(session.feed(WANT.ids[session.length : length]), generated(length)) < 1e-4


def test_a_refill_of_several_steps(backend, tmp_path):
    folder = copy_safetensors(NAME, tmp_path, config={"original_max_position_embeddings": 300})
    ids = np.random.default_rng(0).integers(72, size=302)
    with load(folder, backend, context=400) as engine:
        long, short = engine.session(), engine.session()
        engine.feed_many([(short, ids[:5]), (long, ids[:300])])
        for count in (1, 2):
            got = engine.feed_many([(short, [ids[short.length]]), (long, [ids[long.length]])])
            assert relative_error(got, [engine.logits(ids[: start + count])[-1] for start in (5, 300)]) < 1e-4


def test_generate_crosses(backend, tmp_path):
    """The chat fixture's weights and tokenizer under Phi-3's names, against a greedy loop of single passes."""
    chat, config = support.read_tensors("llama-chat"), support.read_config("llama-chat")
    fused = {"self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"), "mlp.gate_up_proj": ("gate_proj", "up_proj")}
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for whole, parts in fused.items():
            names = [f"model.layers.{layer}.{whole.partition('.')[0]}.{part}.weight" for part in parts]
            tensors |= dict.fromkeys(names, support.REMOVE)
            tensors[f"model.layers.{layer}.{whole}.weight"] = np.concatenate([chat[name] for name in names])
    pairs = config["head_dim"] // 2
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1] * pairs, "long_factor": [9] * pairs}
    changes = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "rope_parameters": rope}
    changes["original_max_position_embeddings"] = ORIGINAL
    with load(copy_safetensors("llama-chat", tmp_path, config=changes, tensors=tensors), backend) as engine:
        prompt = engine.tokenizer.prompt_ids(PROMPT, chat=False)
        ids = list(prompt)
        while len(ids) < 30 and (token := int(engine.logits(ids)[-1].argmax())) not in engine.tokenizer.stop_ids:
            ids.append(token)
        assert len(prompt) < ORIGINAL < len(ids) - 4
        text = "".join(engine.generate(PROMPT, len(ids) - len(prompt), chat=False))
        assert text == engine.tokenizer.decode(ids[len(prompt) :])
