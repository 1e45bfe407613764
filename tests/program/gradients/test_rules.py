"""Every gradient rule against central differences in float64."""

import numpy as np
import pytest

from enginecheck import Mask, Rope, Tape, Temperature, backward, interpret, trace
from enginecheck.program import ACTIVATIONS
from enginecheck.program.gradients import GRADIENTS
from enginecheck.program.reference import OPS
from enginecheck.program.sparse_reference import SPARSE_OPS

HEADS = [(5, 4, 6), (5, 2, 6), (5, 2, 3)]
LONG = [(150, 2, 4), (150, 1, 4), (150, 1, 4)]  # several bands of queries
BATCHED = [(2, *shape) for shape in HEADS]
YARN = Rope(6, 100.0, scaling="yarn", factor=4.0, band=(0.0, 2.0), magnitude=1.3)

CASES = {
    **{name: (lambda x, name=name: (x * 2).activate(name), [(3, 7)]) for name in ACTIVATIONS},
    "add": (lambda a, b: a + b, [(2, 1, 4), (3, 1)]),
    "sub": (lambda a, b: a - b, [(4,), (3, 4)]),
    "mul": (lambda a, b: a * b, [(3, 4), ()]),
    "div": (lambda a, b: a / b.exp(), [(3, 1), (2, 1, 4)]),
    "scalars": (lambda a, b: (a * b + a).gelu(), [(), ()]),
    "numbers": (lambda x: 3 / (2 - x * 0.1), [(3, 4)]),
    "one input twice": (lambda x: x * x + x, [(3, 4)]),
    **{
        f"matmul {a} {b}": (lambda a, b: a @ b, [a, b])
        for a in [(4,), (3, 4), (1, 4), (2, 1, 3, 4)]
        for b in [(4,), (4, 5), (4, 1), (3, 4, 5)]
    },
    "softcap": (lambda x: x.softcap(0.7), [(3, 4)]),
    "clamp": (lambda x: x.clamp(-0.5, 0.8) + x.clamp(high=0.1), [(5, 4)]),
    "softmax": (lambda x: x.softmax(0) * x.softmax(), [(3, 4)]),
    "reshape": (lambda x: x.reshape(4, -1).unsqueeze(0), [(2, 3, 4)]),
    "transpose": (lambda x: x.transpose(1, 2, 0), [(2, 3, 4)]),
    "narrow": (lambda x: x.narrow(1, 1, 2, groups=3) * x.narrow(1, 2, 6), [(2, 12, 3)]),
    "regroup": (lambda x: x.regroup(-1, 2, 3, 2), [(2, 24)]),
    "rms_norm": (lambda x, gain: x.rms_norm(gain, 0.1), [(3, 2, 4), (2, 4)]),
    "bare rms_norm": (lambda x: x.rms_norm(None), [(3, 4)]),
    "layer_norm": (lambda x, gain, bias: x.layer_norm(gain, bias, 0.1), [(3, 2, 4), (4,), (4,)]),
    "bare layer_norm": (lambda x: x.layer_norm(None, None), [(4,)]),
    "embed": (lambda table: table.tracer.input("ids", ("tokens",)).embed(table).linear(table), [(5, 3)]),
    "positions": (lambda table: table.tracer.input("ids", ("tokens",)).positions(2).embed(table), [(9, 3)]),
    "linear": (lambda x, *terms: x.linear(*terms), [(2, 3, 4), (5, 4), (5,), (1,)]),
    "linear of a vector": (lambda x, weight: x.linear(weight), [(4,), (5, 4)]),
    "rope": (lambda x: x.rope(YARN), BATCHED[:1]),
    "partial adjacent rope": (lambda x: x.rope(Rope(4, 10.0, adjacent=True)), HEADS[:1]),
    "temperature": (lambda x: x.temperature(Temperature(0.5, 2, 1)), HEADS[:1]),
    "attend": (lambda q, k, v: q.attend(k, v), HEADS),
    "attend to others": (lambda q, k, v: q.attend(k, v, mask=Mask(False)), [(70, 2, 4), (3, 2, 4), (3, 2, 5)]),
    "attend with everything": (
        lambda q, k, v, sinks: q.attend(k, v, 0.9, Mask(window=3), 1.5, sinks, (0.1, 0.2, 0.3, 0.4)),
        [*BATCHED, (4,)],
    ),
    **{
        f"attend {mask}": (lambda q, k, v, mask=mask: q.attend(k, v, mask=mask), LONG)
        for mask in (Mask(), Mask(window=20), Mask(chunk=50), Mask(False, window=70))
    },
}


def traced(function, shapes):
    return trace(lambda t: function(*(t.weight(f"w{at}", shape) for at, shape in enumerate(shapes))))


def assert_matches_differences(graph, step=1e-6, tolerance=1e-6):
    random = np.random.default_rng(0)
    values = {name: np.asarray(random.normal(size=shape)) for name, shape in graph.weights.items()}
    values["ids"] = np.array([1, 4, 1, 0, 1, 3])
    tape = Tape()
    out_grad = random.normal(size=interpret(graph, values, tape).shape)
    grads = backward(tape, out_grad)
    assert grads.keys() == graph.weights.keys()
    for name, grad in grads.items():
        assert (grad.shape, grad.dtype) == (values[name].shape, np.float64)
        for _ in range(3):
            move = random.normal(size=grad.shape) * step
            up, down = (interpret(graph, values | {name: np.asarray(values[name] + by)}) for by in (move, -move))
            slope = ((up - down) * out_grad).sum() / 2
            assert abs((grad * move).sum() - slope) < tolerance * step * np.linalg.norm(grad), name


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    assert_matches_differences(traced(*CASES[name]))


def test_rope_divisors():
    # Rope's cosines are float32 in any precision, so the step must be larger than their rounding.
    graph = traced(lambda x, logs: x.rope(YARN, logs.exp() + 1), [HEADS[0], (3,)])
    assert_matches_differences(graph, step=2e-3, tolerance=1e-3)


def test_stack():
    assert_matches_differences(trace(lambda t: t.stack(["a", "b"], (3, 4)) @ t.weight("c", (4, 2))))


def test_the_cases_reach_every_rule():
    assert {node.op for case in CASES.values() for node in traced(*case) if node.inputs} == set(GRADIENTS)


def test_only_other_mixers_experts_and_encoders_lack_a_rule():
    lacking = {"latent_attend", "causal_conv", "delta_rule", "scan", "route", "experts", "patch_embed", "pool"}
    lacking |= {"axial_rope", "clip", "concat", "merge_patches", "neighbours", "sinusoids", "unit_length"}
    lacking |= {"patch_attend", "patch_grid", "patch_positions", "patchify", "round_int8", "xielu"}
    lacking |= {"offset_rope", "sparse_attend"}
    assert OPS.keys() - GRADIENTS.keys() <= {"constant", *lacking, *SPARSE_OPS}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_slopes_at_zero_and_far_out(name):
    tape, x = Tape(), np.array([-1e4, -100, 0, 100, 1e4], np.float32)
    interpret(trace(lambda t: t.input("x", (5,)).activate(name)), {"x": x}, tape)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        grad = backward(tape, np.ones(5))["x"]
    assert grad.dtype == np.float32
    assert grad[0] == 0
    assert grad[2] == {"relu": 0, "relu2": 0, "sigmoid": 0.25, "tanh": 1}.get(name, 0.5)
    assert grad[4] == {"relu2": 2e4, "sigmoid": 0, "tanh": 0}.get(name, 1)
