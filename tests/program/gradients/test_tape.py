import numpy as np
import pytest

from enginecheck import (
    Routing,
    ShapeError,
    Tape,
    TapeAction,
    WeightDecay,
    WeightDecayConfig,
    backward,
    interpret,
    trace,
)

X, W = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
PRODUCT = trace(lambda t: t.input("x", (2, 3)) @ t.weight("w", (3, 4)))
ONES = np.ones((2, 4))


def recorded(only=None):
    tape = Tape(only)
    assert (interpret(PRODUCT, {"x": X, "w": W}, tape) == X @ W).all()
    return tape


def test_backward_gives_inputs_and_weights_and_empties_the_tape():
    tape = recorded()
    grads = backward(tape, ONES)
    assert {name: grad.tolist() for name, grad in grads.items()} == {
        "x": (ONES @ W.T).tolist(),
        "w": (X.T @ ONES).tolist(),
    }
    assert tape.actions == []
    with pytest.raises(ValueError, match="empty"):
        backward(tape, ONES)


def test_take_all_hands_over_the_log_in_order():
    tape, actions = Tape(), [TapeAction(name, [], lambda grad: []) for name in "ab"]
    for action in actions:
        tape.push(action)
    taken = tape.take_all()
    assert tape.actions == []
    tape.push(actions[0])
    assert taken == actions


def test_a_users_loss_goes_on_the_end():
    tape = recorded()
    tape.push(TapeAction("loss", [PRODUCT.output], lambda grad: [grad * 2 * (X @ W)]))
    assert (backward(tape, 1.0)["w"] == X.T @ (2 * X @ W)).all()


def test_a_users_action_makes_a_weight():
    tape, root = Tape(), np.sqrt(W)
    tape.push(TapeAction("w", ["root"], lambda grad: [grad * 2 * root]))
    interpret(PRODUCT, {"x": X, "w": root * root}, tape)
    grads = backward(tape, ONES)
    assert grads.keys() == {"x", "root"}
    assert (grads["root"] == X.T @ ONES * 2 * root).all()


def test_an_action_must_give_a_gradient_for_each_input():
    tape = Tape()
    tape.push(TapeAction("y", ["a", "b"], lambda grad: [grad]))
    with pytest.raises(ValueError, match="2 inputs and gave 1"):
        backward(tape, 1.0)


def test_only_records_less():
    assert len(recorded(["w"]).actions) < len(recorded().actions)
    grads = backward(recorded(["w"]), ONES)
    assert list(grads) == ["w"]
    assert (grads["w"] == X.T @ ONES).all()
    with pytest.raises(ValueError, match="no input or weight 'v'"):
        recorded(["v"])


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ShapeError, match=r"\(2, 4\).*\(4,\)"):
        backward(recorded(), np.ones(4))


def test_gradients_share_no_memory():
    tape, given = Tape(), np.ones(3)
    interpret(trace(lambda t: t.input("a", (3,)) + t.input("b", (3,))), {"a": X[0], "b": X[1]}, tape)
    grads = backward(tape, given)
    grads["a"] *= 2
    assert grads["b"].tolist() == given.tolist() == [1, 1, 1]


def test_ops_without_a_rule_are_named_before_any_value_is_read():
    graph = trace(lambda t: t.input("x", (3, 4)).causal_conv(t.weight("taps", (4, 2))).route(Routing(1)))
    tape = Tape()
    with pytest.raises(ValueError, match="no gradient rule for causal_conv, route"):
        interpret(graph, {}, tape)
    assert tape.actions == []


def test_an_op_needs_no_rule_if_no_wanted_gradient_passes_it():
    graph = trace(lambda t: t.input("x", (2, 3)).route(Routing(1)) @ t.weight("w", (3, 4)))
    tape = Tape(only=["w"])
    interpret(graph, {"x": X, "w": W}, tape)
    assert backward(tape, ONES)["w"][:, 0].tolist() == [0, 0, 2]


def test_weight_decay():
    grad, tensor = np.float32([1, 2]), np.float32([4, -8])
    decayed = WeightDecay(WeightDecayConfig(penalty=0.25)).transform(grad, tensor)
    assert (decayed.tolist(), decayed.dtype, grad.tolist()) == ([2, 0], np.float32, [1, 2])
    with pytest.raises(ShapeError):
        WeightDecay(WeightDecayConfig(0.25)).transform(grad, tensor[:1])


@pytest.mark.parametrize("penalty", [-1, float("nan"), float("inf"), "0.1"])
def test_a_bad_penalty(penalty):
    with pytest.raises(ValueError, match="penalty"):
        WeightDecayConfig(penalty)
