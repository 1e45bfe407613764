"""What users stored with a release opens whole."""

import json
import shutil
import tomllib

import pytest

import enginecheck
from enginecheck.examine.headers import examine
from enginecheck.refusals.features import features
from tests.cli.documents import valid_json
from tests.released.interface import CHAT, FIXTURES, GEMMA, LLAMA, run
from tests.released.record import DISTILL, listing
from tests.released.test_interface import RELEASES
from tests.support import MODELS, TOLERANCE, recorded, relative_error

pytestmark = pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)


@pytest.mark.parametrize(
    ("name", "admitted"),
    [
        ("shown-builtin", "llama gemma2 mistral mixtral"),
        ("shown-minimal", "llama"),
        ("smallest", "llama gemma2 mistral"),
        # Conversion drops Mistral's window.
        ("shown-llama.cpp", "llama gemma2 mixtral"),
        ("copied-llama.cpp", "llama gemma2 mixtral"),
    ],
)
def test_a_target_file_gives_its_verdicts(stored, name, admitted):
    target = enginecheck.load_target(stored / f"{name}.toml")
    models = ("llama", "gemma2", "mistral", "mixtral")
    assert [model for model in models if enginecheck.check(MODELS / model, target).admitted] == admitted.split()


def test_a_target_file_keeps_its_limits(stored):
    written = tomllib.loads((stored / "smallest.toml").read_text())["limits"]
    assert len(written) > 3
    assert enginecheck.load_target(stored / "smallest.toml").limits == written


def test_settings(stored, tmp_path, monkeypatch):
    shutil.copy(stored / "settings.toml", tmp_path / "pyproject.toml")
    shutil.copy(stored / "smallest.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    code, out = run(LLAMA)
    found = [
        (each["target"], each["strict"], each["model"]["context"], each["memory"]["limit"])
        for each in json.loads(out)["reports"]
    ]
    assert (code, found) == (0, [("builtin", True, 64, 24 << 30), ("smallest", True, 64, 24 << 30)])
    assert "weight values" not in out


@pytest.mark.parametrize("name", ["report", "reports"])
def test_a_report_fits_the_schema(stored, name):
    assert valid_json((stored / f"{name}.json").read_text())["schema"] == 1


def test_a_report_names_the_refusals_of_today(stored, monkeypatch):
    def identities(report):
        return [(each["kind"], each["code"], each["key"], each.get("layer")) for each in report["refusals"]]

    monkeypatch.chdir(FIXTURES.parent)
    old = json.loads((stored / "report.json").read_text())
    assert (FIXTURES.parent / old["source"], old["verdict"]) == (GEMMA, "refused")
    assert identities(enginecheck.check(old["source"], old["target"]).to_dict()) == identities(old)


@pytest.mark.parametrize(
    ("name", "target", "source", "error"),
    [("fixed", "minimal", "granite", TOLERANCE), ("fixed.gguf", "llama.cpp", "llama-chat", 0.05)],
)
def test_a_fixed_checkpoint_computes_its_source(stored, name, target, source, error):
    want = recorded(source)
    with enginecheck.load(stored / name, "numpy", target=target, deep=True) as engine:
        assert engine.report.warnings == ()
        assert relative_error(engine.logits(want.ids), want.logits) < error


def test_a_distillation_resumes(stored, tmp_path):
    shutil.copy(stored / "small.gguf.distill", tmp_path)
    stages = set()
    result = enginecheck.fix(
        CHAT / "model.gguf",
        tmp_path / "small.gguf",
        distill=stored / "text.txt",
        progress=lambda what, done, total: stages.add(what) if done < total else None,
        **DISTILL,
    )
    assert (result.written, result.distillation.resumed, result.distillation.steps) == (True, True, 3)
    assert "Rounding" not in stages


def test_every_family_would_resume(stored):
    listings = json.loads((stored / "listings.json").read_text())
    assert {name: listing(examine(MODELS / name / "model.gguf").plan.graph) for name in listings} == listings


def test_a_target_file_inherits_only_the_features_that_its_release_had(stored, tmp_path):
    """A new feature needs the latest `schema` in features.toml, or an old file would claim it for its engine."""
    schema = tomllib.loads((stored / "shown-builtin.toml").read_text())["schema"]
    codes = json.loads((stored / "interface.json").read_text())["codes"]
    assert [code for code, entry in features().items() if entry.schema <= schema and code not in codes] == []
    (path := tmp_path / "old.toml").write_text(f'schema = {schema}\nextends = "builtin"\n')
    assert enginecheck.load_target(path).features == enginecheck.load_target(stored / "shown-builtin.toml").features
