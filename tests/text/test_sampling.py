import numpy as np
import pytest

from enginecheck.engine.decoder.sampling import Sampler, highest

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


@pytest.mark.parametrize("size", [1025, 5000])
def test_the_shortcuts_for_a_large_vocabulary(size):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32).round(2)
    logits[-1], logits[256:512] = 9, -1e30
    edges = np.cumsum(np.exp(logits.astype(np.float64) / 1.5))
    sampler, shares = Sampler(1.5, seed=0), np.random.default_rng(0).random(200)
    assert [sampler(logits) for _ in shares] == np.searchsorted(edges, shares * edges[-1]).tolist()
    for count in (1, 40, 1024, size):
        assert highest(logits, count).tolist() == np.flatnonzero(logits >= np.sort(logits)[-count]).tolist()


def test_only_what_is_allowed_is_drawn():
    allowed = np.array([True, False, True, False, False])
    assert {Sampler(1, seed=seed)(LOGITS, allowed) for seed in range(30)} == {0, 2}
    assert Sampler(1, top_k=1)(LOGITS, allowed) == 0
    with pytest.raises(ValueError, match="no token is allowed"):
        Sampler()(LOGITS, allowed & False)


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
