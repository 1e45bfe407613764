"""What `ignore` takes out of a verdict, and what it leaves."""

import pytest

import enginecheck
from enginecheck.examine.waivers import Waivers
from tests.support import MODELS, read_config


@pytest.mark.parametrize(
    ("pattern", "waived"),
    [("llamacpp.unverified", True), ("*", False), ("llamacpp.*", False), ("architectures", False)],
)
def test_what_cannot_be_verified_is_waived_by_its_code_alone(pattern, waived):
    config = read_config("llama") | {"architectures": ["XverseForCausalLM"]}
    report = enginecheck.check(MODELS / "llama", "llama.cpp", config=config, ignore=[pattern])
    assert report.admitted == waived
    assert [each.code for each in (report.waived if waived else report.refusals)] == ["llamacpp.unverified"]


@pytest.mark.parametrize("code", ["probe.unverified", "twin.quantisation"])
def test_what_a_probe_cannot_vouch_for_is_waived_by_its_exact_code(code):
    refusal = enginecheck.Program("not known", code=code, key="key")
    assert [Waivers([pattern]).covers(refusal) for pattern in (code, "*", "key")] == [True, False, False]
