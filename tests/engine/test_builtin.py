"""Every feature that `builtin` lists runs on every backend. tests/loader/formats does the same for its formats.

Most are proved by a fixture. The rest are here, in programs traced by hand and held to the interpreter.
"""

from functools import partial
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import save_file

from enginecheck import Engine, Report, Rope, interpret, load_target, lower, trace
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.loader import open_checkpoint
from enginecheck.loader.weights import Weights
from enginecheck.lowering.admission import step_needs
from enginecheck.program import Routing
from enginecheck.program.gating import gated
from tests import support
from tests.program.programs import random_values


def weight(x, *shape):
    return x.tracer.weight(f"w{next(NUMBERS)}", shape)


def linear(x, width, bias=False):
    return x.linear(weight(x, width, x.size()), weight(x, width) if bias else None)


def norm(x):
    return x.rms_norm(weight(x, x.size()), 0.01)


def ffn(x, function):
    return linear(linear(x, 12).activate(function), 8)


def convolved(x, heads, function="relu"):
    return (
        linear(x, heads * 4, True)
        .causal_conv(weight(x, heads * 4, 3), weight(x, heads * 4))
        .activate(function)
        .split_heads(heads)
    )


def delta_net(x):
    decay = linear(x, 2).softplus() * -weight(x, 2).exp()
    y = convolved(x, 1).delta_rule(convolved(x, 1), convolved(x, 2), decay, linear(x, 2).sigmoid())
    return linear(norm(y).merge_heads() * linear(x, 8).sigmoid(), 8)


def mamba2(x):
    y = convolved(x, 2).scan(
        linear(x, 2).softplus(), convolved(x, 1), convolved(x, 1), -weight(x, 2).exp(), weight(x, 2)
    )
    return linear(y.merge_heads() * linear(x, 8).silu(), 8, True)


def mamba(x):
    heads = convolved(x, 2).merge_heads()
    b, c = (norm(linear(heads, 3)).split_heads(1) for _ in "bc")
    y = heads.split_heads(8).scan(linear(linear(heads, 2), 8).softplus(), b, c, -weight(x, 8, 3).exp(), weight(x, 8))
    return linear(y.merge_heads() * linear(x, 8).silu(), 8, True)


def lightning_attention(x):
    q, k, v = (linear(x, 8).tanh().split_heads(2) for _ in "qkv")
    return linear(norm(v.scan(None, k, q, -weight(x, 2).exp(), None).merge_heads()) * linear(x, 8).sigmoid(), 8)


def kimi_delta(x):
    decay = ((linear(linear(x, 3), 8) * weight(x, 8)).sigmoid() * -2).split_heads(2)
    y = convolved(x, 2).delta_rule(convolved(x, 2), convolved(x, 2), decay, linear(x, 2).sigmoid())
    return linear(norm(y).merge_heads() * linear(x, 8).sigmoid(), 8)


def short_conv(x):
    return linear(linear(x, 8, True) * (linear(x, 8) * linear(x, 8)).causal_conv(weight(x, 8, 3), weight(x, 8)), 8)


def attention(x):
    q, k = (linear(x, 8).split_heads(2).rope(Rope(4, magnitude=1.3)) for _ in "qk")
    return q.attend(k, linear(x, 8).split_heads(2)).merge_heads().linear(weight(x, 8, 8), weight(x, 8), weight(x, 1))


def latent_attention(x):
    q, q_rope, k_rope = (linear(x, 4 * heads, True).split_heads(heads) for heads in (2, 2, 1))
    y = q.latent_attend(q_rope, norm(linear(x, 6)), k_rope, weight(x, 2, 4, 6), weight(x, 2, 5, 6), 0.4)
    return linear(y.merge_heads(), 8)


def gated_heads(x):
    q, k, v = (linear(x, 8).split_heads(2) for _ in "qkv")
    return linear(norm((q.attend(k, v) * linear(x, 2).softplus().unsqueeze(-1)).merge_heads()), 8)


def xielu(x):
    return linear(norm(linear(x.round_int8(), 12).xielu(*(weight(x, 1) for _ in range(4)))), 8)


def clamped(x):
    early, late = (linear(gated(linear(x, 12), linear(x, 12), "silu", 0.3, each, 1.0), 8) for each in (False, True))
    weights = linear(x, 4).route(Routing(2, "sparsemixer", False, jitter=0.3))
    banks = weight(x, 4, 6, 8), weight(x, 4, 6, 8), weight(x, 4, 8, 6)
    return early + late + x.experts(weights, banks, limit=0.3, late_limit=True)


def scaled_experts(x):
    banks = weight(x, 4, 6, 8), weight(x, 4, 6, 8), weight(x, 4, 8, 6)
    return x.experts(linear(x, 4).route(Routing(2)), banks, factors=[weight(x, 4) for _ in banks])


def model(*cores):
    def program(t):
        x = t.input("ids", ("tokens",)).embed(t.weight("table", (11, 8)))
        for core in cores:
            x = x + core(norm(x))
        return linear(norm(ffn(x, "relu") * 0.5), 11)

    return trace(program)


NUMBERS = count()
PROGRAMS = {
    "activations": model(*(partial(ffn, function=each) for each in ("sigmoid", "tanh", "softplus", "quick_gelu"))),
    **{core.__name__: model(core) for core in (delta_net, mamba2, short_conv, attention, latent_attention)},
    **{core.__name__: model(core) for core in (gated_heads, xielu, clamped, scaled_experts)},
    **{core.__name__: model(core) for core in (mamba, lightning_attention, kimi_delta)},
}


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_as_the_interpreter_runs_it(name, backend, tmp_path):
    graph, ids = PROGRAMS[name], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
    weights = {name: value for name, value in random_values(graph).items() if name != "ids"}
    save_file(weights, tmp_path / "model.safetensors")
    want = interpret(graph, {**weights, "ids": np.array(ids)})
    stored = Weights(open_checkpoint(tmp_path / "model.safetensors"))
    with Engine(lower(graph, context=16), stored, Report(name, "builtin"), None, backend) as engine:
        assert support.relative_error(engine.logits(ids), want) < 1e-4
        assert support.relative_error(support.decode(engine, ids, 4), want[3:]) < 1e-4


def test_no_feature_of_builtin_goes_untried():
    files = [
        *support.FIXTURES.glob("models/*/model.*"),
        *support.FIXTURES.glob("vision/*/model.*"),
        *support.FIXTURES.glob("encoders/*/model.*"),
    ]
    # A context within the recorded ids keeps only the windows and thresholds that those ids cross.
    plans = [examine(path, Options(context=28)).plan for path in files] + [lower(graph) for graph in PROGRAMS.values()]
    plans += [plan for path in support.FIXTURES.glob("towers/*/model.*") for _, plan in examine(path).other_parts()]
    for examined in map(examine, support.FIXTURES.glob("encoder_decoders/*/model.*")):
        plans += [examined.plan, *(plan for _, plan in examined.parts)]
    tried = {need.code for plan in plans for step in plan.steps for need in step_needs(step)}
    assert sorted(load_target("builtin").features - tried) == []
