import numpy as np
import pytest

from enginecheck.engine.decoder.sampling import Sampler

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


def test_greedy_takes_the_first_of_the_best():
    assert Sampler(top_k=3, top_p=0.5)(np.array([1, 3, 3], np.float32)) == 1


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [1, 16, 0.25, 9, 2.25]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 0, 3, 1.5]),
        ({"temperature": 1, "top_p": 0.75, "top_k": 3}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, chances):
    sampler = Sampler(seed=0, **options)
    counts = np.bincount([sampler(LOGITS) for _ in range(3000)], minlength=5)
    assert (counts > 0).tolist() == [chance > 0 for chance in chances]
    np.testing.assert_allclose(counts / 3000, np.divide(chances, sum(chances)), atol=0.03)


def test_ties_all_pass_top_k_and_top_p_takes_what_it_needs():
    flat = np.zeros(10, np.float32)
    assert len(Sampler(1, top_k=2).candidates(flat)[0]) == 10
    assert len(Sampler(1, top_p=0.25).candidates(flat)[0]) == 3


def test_a_seed_fixes_the_draws_and_nothing_else_changes():
    state, logits = np.random.get_state()[1].copy(), LOGITS.copy()
    samplers = [Sampler(1, seed=seed) for seed in (1, 1, 2)]
    first, second, other = zip(*([sampler(logits) for sampler in samplers] for _ in range(30)), strict=True)
    assert first == second != other
    assert (np.random.get_state()[1] == state).all() and (logits == LOGITS).all()


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [-1, np.nan, np.inf, "1", None],
        "top_k": [0, 1.5, True],
        "top_p": [0, 1.1, np.nan],
        "seed": [-1, 0.5],
    }.items(),
)
def test_bad_arguments_are_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            Sampler(**{name: value})


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_must_be_finite(temperature, bad):
    with pytest.raises(ValueError, match="1 of 3 logits are not finite"):
        Sampler(temperature)(np.array([0, bad, 1], np.float32))
