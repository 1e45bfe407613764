"""The sparse indexer of DeepSeek-V3.2 and GLM-5. Their fixtures pick 11 keys, of 28 and of 420."""

import numpy as np
import pytest

import enginecheck
from enginecheck.examine.headers import examine
from enginecheck.lowering import caches
from tests import support
from tests.support import REMOVE, copy_safetensors, fixture, recorded, relative_error

NAMES = ["deepseek_v32", "glm_moe_dsa"]


@pytest.mark.parametrize("name", NAMES)
def test_an_indexer_is_needed_only_beyond_its_last_key(name, tmp_path):
    (target := tmp_path / "dense.toml").write_text('extends = "builtin"\n[units]\nattention = []\n')
    assert enginecheck.check(fixture(name), target, context=11).admitted
    refusals = enginecheck.check(fixture(name), target, context=12).refusals
    own = [(each.layer, each.key) for each in refusals if each.code == "attention.sparse-indexer"]
    assert own == [(0, "index_topk"), (1, "index_topk")]
    assert [each.layer for each in refusals if each.code == "attention.shared-indexer"] == [2] * (name == "glm_moe_dsa")
    assert all("--context 11" in each.remedy for each in refusals)


def test_a_target_of_schema_1_does_not_inherit_the_indexer(tmp_path):
    (target := tmp_path / "old.toml").write_text('schema = 1\nextends = "builtin"\n')
    assert {each.code for each in enginecheck.check(fixture(NAMES[0]), target).refusals} == {"attention.sparse-indexer"}


@pytest.mark.parametrize("name", NAMES)
def test_the_picks_matter_and_begin_after_the_last_key(name, tmp_path):
    want = recorded(name)
    with enginecheck.load(copy_safetensors(name, tmp_path, config={"index_topk": 64})) as engine:
        errors = list(map(relative_error, engine.logits(want.ids), want.logits))
    assert max(errors[:11]) < support.TOLERANCE and np.median(errors[11:]) > 0.05


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("absorbed", [True, False])
def test_sessions_together_with_either_cache(backend, absorbed, monkeypatch):
    """Quantised key matrices are not absorbed, so that each head has keys and values of its own."""
    monkeypatch.setattr("enginecheck.engine.compile.views.Views.is_float", lambda *_: absorbed)
    want, lengths = recorded("glm_moe_dsa"), np.array([2, 20, 9])
    with enginecheck.load(fixture("glm_moe_dsa"), backend=backend) as engine:
        sessions = [engine.session() for _ in lengths]
        engine.feed_many([(session, want.ids[:length]) for session, length in zip(sessions, lengths, strict=True)])
        for count in (1, 4, 1):
            got = engine.feed_many([(each, want.ids[each.length : each.length + count]) for each in sessions])
            lengths += count
            assert relative_error(got, want.logits[lengths - 1]) < support.TOLERANCE


def test_only_the_layers_with_an_indexer_cache_its_keys():
    shapes = caches.caches(examine(fixture("glm_moe_dsa")).plan.graph, lambda _: True)
    assert sorted(shapes) == [(1, 10, 0, 1)] * 2 + [(1, 20 + 8, 0, 1)] * 3


@pytest.mark.parametrize(
    "config", [{"indexer_types": ["shared", "full", "full"]}, {"indexer_types": REMOVE, "index_topk_pattern": "SFF"}]
)
def test_the_first_layer_has_no_picks_to_share(config, tmp_path):
    (refusal,) = enginecheck.check(copy_safetensors("glm_moe_dsa", tmp_path, config=config)).refusals
    assert (refusal.code, refusal.key) == ("program.config", "indexer_types")


@pytest.mark.parametrize("name", [*NAMES, "deepseek_v4"])
def test_few_heads_leave_keys_tied(name, tmp_path):
    def judged(heads, **options):
        report = enginecheck.check(
            copy_safetensors(name, tmp_path, config={"index_n_heads": heads}), config_only=True, **options
        )
        return {each.code for each in (*report.refusals, *report.notes) if each.key == "index_n_heads"}

    assert judged(1) == {"attention.sparse-indexer"} and judged(4) == {"config.indexer-ties"}
    assert judged(1, context=11) == judged(16) == set()
