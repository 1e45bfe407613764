"""Hand-traced programs through the public `lower`."""

import pickle
from dataclasses import FrozenInstanceError

import pytest

import enginecheck
from enginecheck import Attention, Ffn, Mask, Mixer, Norm, Program, Refused, Rope, lower, trace
from enginecheck.examine.headers import examine
from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.ffn import FeedForward
from tests.support import fixture


def ffn(x, activation="silu", name="", flip=False):
    t = x.tracer
    gate, up, down = t.weight(f"{name}gate", (12, 8)), t.weight(f"{name}up", (12, 8)), t.weight(f"{name}down", (8, 12))
    a, b = getattr(x @ gate.t(), activation)(), x @ up.t()
    return (b * a if flip else a * b) @ down.t()


def attention(x, rotate=True, tweak=lambda v: v, **options):
    q, k, v, out = (x.tracer.weight(name, (8, 8)) for name in "qkvo")
    q, k, v = ((x @ each.t()).split_heads(2) for each in (q, k, v))
    if rotate:
        q, k = q.rope(Rope(4)), k.rope(Rope(4))
    return q.attend(k, tweak(v), **options).merge_heads() @ out.t()


def blocks(*cores, shape=(5, 8)):
    def program(t):
        x = t.input("x", shape)
        for index, core in enumerate(cores):
            x = x + core(x.rms_norm(t.weight(f"norm{index}", (8,)), 1e-5))
        return x

    return trace(program)


def refusals(graph, target="builtin"):
    with pytest.raises(Refused) as caught:
        lower(graph, target=target)
    assert caught.value.refusals == caught.value.report.refusals
    return caught.value.refusals


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8), ("tokens", 8)])
@pytest.mark.parametrize("flip", [False, True])
def test_a_spelled_out_swiglu_is_the_unit_that_llama_has(shape, flip):
    (unit,) = lower(blocks(lambda x: ffn(x, flip=flip), shape=shape), target="minimal").units
    llama = examine(fixture("llama")).plan.units[2]
    assert type(unit) is type(llama) is FeedForward
    assert (unit.activation, unit.gate.weight.attrs["name"], unit.up.weight.attrs["name"]) == ("silu", "gate", "up")


def test_relu_is_refused_by_minimal_alone():
    graph = blocks(lambda x: ffn(x, "relu"))
    assert lower(graph).units[0].activation == "relu"
    (refusal,) = refusals(graph, "minimal")
    assert (refusal, refusal.code) == (Ffn(0, "ReLU"), "activation.relu")


def test_a_block_needs_no_norm_and_no_residual_add_on_builtin():
    graph = trace(lambda t: ffn(t.input("x", (5, 8))))
    assert [type(unit) for unit in lower(graph).units] == [FeedForward]
    assert {each.code for each in refusals(graph, "minimal")} == {"block.no-residual", "norm.none-before-block"}


def test_layers_are_counted_by_their_mixers():
    plan = lower(blocks(attention, ffn, attention, ffn, ffn))
    assert [step.layer for step in plan.steps] == [0, 0, 1, 1, 2]
    assert [type(unit) for unit in plan.units[:2]] == [SelfAttention, FeedForward]


def test_the_descent_recovers_and_finds_every_reason():
    graph = blocks(
        lambda x: attention(x, tweak=lambda v: v.exp()),
        lambda x: ffn(x, "exp"),
        lambda x: attention(x, mask=Mask(window=2)),
        lambda x: ffn(x.rms_norm(None), name="second"),
        lambda x: x.causal_conv(x.tracer.weight("taps", (8, 2))),
    )
    found = {(type(each), each.layer, each.code) for each in refusals(graph, "minimal")}
    assert found == {
        (Attention, 0, "attention.unknown"),
        (Ffn, 0, "ffn.unknown"),
        (Attention, 1, "attention.sliding-window"),
        (Norm, 1, "norm.unknown"),
        (Mixer, 2, "mixer.unknown"),
    }


@pytest.mark.parametrize(
    "core",
    [
        # Each looks like a unit to a matcher that follows one path, and computes something else.
        lambda x: (
            ((x @ x.tracer.weight("g", (8, 8))).silu() * (x.relu() @ x.tracer.weight("u", (8, 8))))
            @ x.tracer.weight("d", (8, 8))
        ),
        lambda x: ffn(x) * ffn(x, name="other"),
        lambda x: ffn(x) + x,
        lambda x: -ffn(x),
        lambda x: attention(x, tweak=lambda v: v.reshape(5, 8).clamp(-1, 2).split_heads(2)),
        lambda x: attention(x, tweak=lambda v: v.transpose(0, 2, 1).reshape(v.shape)),
        lambda x: attention(x, mask=Mask(causal=False)),
        lambda x: attention(x, tweak=lambda v: v.rope(Rope(4))),
        lambda x: attention(x, sinks=x.tracer.input("sinks", (2,))),
        lambda x: (x @ (x.tracer.weight("u", (8, 8)) * 2)).relu() @ x.tracer.weight("d", (8, 8)),
        lambda x: (x @ x.tracer.input("u", (8, 8))).relu() @ x.tracer.weight("d", (8, 8)),
        lambda x: x,
    ],
)
def test_a_near_miss_is_refused(core):
    assert len(refusals(blocks(core))) == 1


def test_keys_that_no_earlier_layer_caches_are_refused():
    def program(t):
        x = t.input("x", (5, 8))
        kv = x.split_heads(2)
        y = x.rms_norm(t.weight("norm", (8,)))
        return x + (y @ t.weight("q", (8, 8))).split_heads(2).attend(kv, kv).merge_heads() @ t.weight("o", (8, 8))

    assert [each.code for each in refusals(trace(program))] == ["attention.unknown"]


@pytest.mark.parametrize(
    "program",
    [
        lambda t: (t.input("x", (4, 8)) @ t.weight("w", (8, 2))).gelu(),
        lambda t: t.input("x", (4, 8)).softmax(0),
        lambda t: t.input("x", (4, 8)) + t.input("y", (4, 8)),
        lambda t: t.weight("w", (4, 8)),
    ],
)
def test_a_program_of_no_units_is_refused_as_a_program(program):
    assert Program in {type(each) for each in refusals(trace(program))}


def test_refusals_are_values():
    refusal = Attention(3, "a window", code="attention.sliding-window", key="sliding_window")
    assert len({refusal, Attention(3, "a window"), Ffn(3, "a window")}) == 2
    match refusal:
        case Attention(layer, what):
            assert (layer, what) == (3, "a window")
        case _:
            pytest.fail("no match")
    with pytest.raises(FrozenInstanceError):
        refusal.layer = 4
    with pytest.raises(Refused) as caught:
        enginecheck.load(fixture("gemma2"), target="minimal")
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report
