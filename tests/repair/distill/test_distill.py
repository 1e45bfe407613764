from dataclasses import replace

import gguf
import numpy as np
import pytest

from enginecheck import Graph, Tracer, interpret
from enginecheck.repair.distill import DistillError, DistillSettings, Network, distill, divergence, run, windows
from enginecheck.repair.distill.grids import nearest
from enginecheck.repair.distill.student import Student
from tests.repair.distill.models import matrices, model, plainly_rounded, text, written
from tests.support import fixture, fixture_names, oracle_unless, recorded

pytestmark = pytest.mark.filterwarnings("error")

QUICK = DistillSettings(steps=20, length=64, calibration=8, held_out=2)
UNSEEN = np.reshape(text(256, seed=1), (4, 64))


def quantised(source=None, format="Q4_0", settings=QUICK, ids=None, **options):
    source = source or model("llama")
    return distill(source, source, ids or text(), matrices(source, format), settings, **options)


def swapped(source, **ops):
    """The model with other ops; None drops one."""
    tracer, copies = Tracer(), {None: None}
    for node in source.graph:
        inputs, op = [copies[each] for each in node.inputs], ops.get(node.op, node.op)
        copies[node] = tracer.node(op, *inputs, **node.attrs) if op else inputs[0]
    return Network(Graph(copies[source.graph.output]), source.weights)


def same(a, b):
    contents = [{name: each.tobytes() for name, each in (result.blocks | result.floats).items()} for result in (a, b)]
    return contents[0] == contents[1] and (a.curve, a.step, a.after) == (b.curve, b.step, b.after)


@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", "Q4_0"), ("llama", "Q4_1"), ("llama", "Q8_0"), ("gemma2", "Q4_0"), ("gpt2", "Q4_0"), ("phi3", "Q4_1")],
)
def test_quantising_beats_plain_rounding_on_unseen_text(name, format):
    source = model(name)
    formats, result = matrices(source, format), quantised(source, format, replace(QUICK, calibration=24))
    plain = Network(
        source.graph, source.weights | {key: plainly_rounded(source.weights[key], format) for key in formats}
    )
    ours = written(source, result, formats)
    assert divergence(source, ours, UNSEEN).kl < 0.6 * divergence(source, plain, UNSEEN).kl
    assert divergence(source, ours, result.held_out) == result.after


@pytest.mark.parametrize("ops", [{"softcap": None}, {"gelu_tanh": "silu"}])
def test_training_wins_back_an_approximation(ops):
    teacher = model("gemma2", "safetensors")
    student = swapped(teacher, **ops)
    result = distill(teacher, student, text(), settings=replace(QUICK, steps=48))
    assert not result.blocks
    assert divergence(teacher, written(student, result, {}), UNSEEN).kl < 0.5 * divergence(teacher, student, UNSEEN).kl


def test_scales_and_gains_win_back_an_approximation_too():
    teacher = model("gemma2")
    student, formats = swapped(teacher, softcap=None), matrices(teacher, "Q4_0")
    result = distill(teacher, student, text(), formats, replace(QUICK, steps=32))
    assert result.after.kl < 0.9 * result.before.kl
    assert divergence(teacher, written(student, result, formats), result.held_out) == result.after


def test_the_penalty_holds_the_weights_near_their_start():
    teacher = model("llama")
    student = swapped(teacher, silu="gelu")
    free, held = (distill(teacher, student, text(), settings=replace(QUICK, penalty=each)) for each in (0, 1))
    moved = [
        sum(np.square(new - teacher.weights[key]).sum() for key, new in each.floats.items()) for each in (free, held)
    ]
    assert 0 < moved[1] < moved[0] / 4


def test_the_best_step_is_returned_and_not_the_last():
    wild, rounded = (quantised(settings=replace(QUICK, **change)) for change in ({"rate": 100.0}, {"steps": 0}))
    assert wild.curve[-1].kl > 2 * wild.before.kl
    assert (wild.step, wild.steps) == (0, 20)
    assert same(replace(wild, curve=()), replace(rounded, curve=()))


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1"])
def test_the_gradient_of_a_change(format):
    source, name, random = model("llama"), "blk.0.attn_q.weight", np.random.default_rng(0)
    for key, trained in Student(source, {name: nearest(source.weights[name], format)}, {}).trained.items():
        grad, change = random.normal(size=source.weights[key].shape), random.normal(size=trained.zero().shape)
        terms = (trained.values(change) - trained.values(trained.zero())) * grad
        assert abs((trained.gradient(grad) * change).sum() - terms.sum()) < 2e-3 * np.linalg.norm(terms)


def test_progress():
    events = []
    result = quantised(progress=events.append)
    rounding = [event for event in events if event.stage == "round"]
    assert rounding[-1].done == rounding[-1].total == len(result.blocks)
    assert events == [*rounding, *result.curve]
    assert [event.done for event in events if event.stage == "train"] == list(range(1, 21))
    assert [event.done for event in events if event.stage == "held-out"] == [0, 16, 20]
    assert result.after.kl == min(event.kl for event in events if event.stage == "held-out")


def test_the_seed_decides():
    first = quantised()
    assert same(first, quantised())
    assert not same(first, quantised(settings=replace(QUICK, seed=1)))


@pytest.mark.parametrize(("stage", "done"), [("round", 6), ("train", 3), ("train", 18)])
def test_an_interrupted_run_resumes_to_the_same_bytes(tmp_path, monkeypatch, stage, done):
    def interrupt(event):
        if event.stage == stage and event.done >= done:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "_SAVED_EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        quantised(state=tmp_path / "state", progress=interrupt)
    resumed = quantised(state=tmp_path / "state")
    assert resumed.resumed
    assert same(resumed, quantised())
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_a_finished_run_is_not_done_again(tmp_path):
    first = quantised(state=tmp_path / "state")
    again = quantised(state=tmp_path / "state", settings=replace(QUICK, seconds=0))
    assert same(first, again)
    assert not again.timed_out


def test_another_runs_state_is_not_used(tmp_path):
    source, base = model("llama"), {"settings": replace(QUICK, steps=0), "state": tmp_path / "state"}
    other = Network(source.graph, source.weights | {"output_norm.weight": source.weights["output_norm.weight"] * 2})
    for change in ({"source": other}, {"ids": text(seed=2)}, {"format": "Q4_1"}, {"settings": QUICK}, {"prefix": [1]}):
        quantised(**base)
        assert not quantised(**base | change).resumed


def test_a_file_that_is_no_state_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(DistillError, match="no state"):
        quantised(state=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_failed_save_keeps_the_last_state(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    def fill(event):
        if event.stage == "train":
            monkeypatch.setattr("os.fsync", full)

    with pytest.raises(OSError, match="No space"):
        quantised(state=tmp_path / "state", progress=fill)
    monkeypatch.undo()
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    assert quantised(state=tmp_path / "state").resumed


def test_without_time_there_is_still_a_model_and_a_later_run_does_it_properly(tmp_path):
    hurried = quantised(settings=replace(QUICK, seconds=0), state=tmp_path / "state")
    assert (hurried.timed_out, hurried.steps) == (True, 0)
    assert hurried.blocks.keys() == matrices(model("llama"), "Q4_0").keys()
    assert same(quantised(state=tmp_path / "state"), quantised())


def test_windows_are_held_out_of_training():
    train, held_out = windows(range(1, 1001), length=11, prefix=[0], held_out=3)
    assert (train.shape, held_out.shape) == ((97, 11), (3, 11))
    assert sorted([*train.ravel(), *held_out.ravel()]) == [0] * 100 + list(range(1, 1001))
    assert held_out[:, 0].tolist() == [0, 0, 0]


def test_divergence_against_its_definition():
    want = recorded("gemma2")
    student = swapped(model("gemma2", "safetensors"), gelu_tanh="relu")
    got = interpret(student.graph, student.weights | {"ids": np.array(want.ids)})
    p, q = (np.exp(each) / np.exp(each).sum(-1, keepdims=True) for each in np.float64([want.logits, got]))
    found = divergence(model("gemma2", "safetensors"), student, [want.ids])
    assert found == pytest.approx(((p * np.log(p / q)).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).mean(), 28), 1e-3)


def test_an_op_without_a_rule_is_named_before_a_weight_is_read():
    unread = Network(model("mixtral", "safetensors").graph, {})
    with pytest.raises(DistillError, match="no gradient rule for experts, route"):
        distill(unread, unread, text())


def test_bad_input():
    source = model("llama")
    broken = Network(source.graph, source.weights | {"output_norm.weight": np.full(32, np.inf)})
    for arguments, message in [
        ((source, text(100)), "has 100 tokens, and at least 512"),
        ((source, [72] * 600), "text's ids"),
        ((source, text(), {"absent": "Q4_0"}), "no weight 'absent'"),
        ((source, text(), {"output.weight": "Q6_K"}), "there are Q4_0"),
        ((broken, text()), "output_norm.weight.* not finite"),
    ]:
        with pytest.raises(DistillError, match=message):
            distill(source, *arguments)


@pytest.mark.parametrize("bad", [{"steps": -1}, {"seed": 1.5}, {"length": 1}, {"seconds": float("nan")}, {"rate": "1"}])
def test_bad_settings(bad):
    with pytest.raises(DistillError, match=next(iter(bad))):
        DistillSettings(**bad)


@pytest.mark.parametrize("name", [oracle_unless(at % 3 == 0, name) for at, name in enumerate(fixture_names("gguf"))])
def test_every_dense_fixture_can_be_rounded(name):
    source, stored = model(name), [each.name for each in gguf.GGUFReader(fixture(name, "gguf")).tensors]
    mixers = any(part in each for each in stored for part in ("_exps", ".ssm_", ".shortconv.", ".attn_kv_a"))
    if mixers or name == "apertus":
        with pytest.raises(DistillError, match="no gradient rule"):
            quantised(source)
        return
    if not matrices(source, "Q8_0"):
        pytest.skip("it is narrower than a block")
    # At 8 bits, a factor that is folded into the wrong weight stands out from the rounding.
    result = quantised(source, "Q8_0", DistillSettings(steps=1, length=32, calibration=4, held_out=1))
    assert 0 < result.before.kl < 2e-3


def test_the_default_steps_follow_what_did_the_damage():
    teacher, settings = model("llama"), DistillSettings(length=32, calibration=4, held_out=1, seconds=0)
    nudged = Network(teacher.graph, teacher.weights | {"output.weight": teacher.weights["output.weight"] * 1.02})
    students, formats = (nudged, swapped(teacher, silu="tanh")), matrices(teacher, "Q4_0")
    assert [distill(teacher, each, text(), formats, settings).curve[0].total for each in students] == [16, 96]
