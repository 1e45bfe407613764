"""A URL's password and signature are sent to its server, and shown nowhere."""

import base64
import json
import pickle
import traceback
from pathlib import Path

import pytest

import enginecheck
from enginecheck.cli import invoke
from enginecheck.loader import expand_source, open_checkpoint
from enginecheck.refusals.addresses import without_secrets, without_secrets_in
from tests.loader.files import assert_holds_arrays, error_of, single
from tests.repair.support import lora
from tests.support import copy_safetensors, fixture

PASSWORDS = [
    "SECRET",
    "SECRET/SECRET",
    "SECRET#SECRET",
    "SECRET?SECRET",
    "#SECRET",
    "/SECRET",
    "S@C:R[T",
    "99999/SECRET",
]


def signed(site, path, password="SECRET/SECRET"):
    return f"{site.url}/{path}?sig=SECRET".replace("//", f"//me:{password}@")


@pytest.mark.parametrize(
    ("source", "want"),
    [
        *((f"https://me:{each}@example.com/m.gguf?sig=a%2Fb#x", "https://example.com/m.gguf") for each in PASSWORDS),
        ("https://token@example.com/m", "https://example.com/m"),
        ("https://me:123/abc@example.com/m", "https://example.com/m"),
        ("https://me:p@ss/word@example.com/m", "https://example.com/m"),
        ("https://me:a/b@example.com/m?sig=x@y", "https://…"),
        ("https://me:a/b@", "https://"),
        (" HTTPS://me:pw@[::1]:8000/m", " HTTPS://[::1]:8000/m"),
        ("/project/git+https://me:pw@example.com/m", "/project/git+https://example.com/m"),
        ("s3://key:a/b@bucket/m", "s3://bucket/m"),
        (Path("https://me:pw@example.com/m?sig=x"), "https:/example.com/m"),
        ("https://me:pw@example.com/me@example.org/m", "https://example.com/me@example.org/m"),
    ],
)
def test_what_is_removed(source, want):
    assert without_secrets(source) == without_secrets(want) == want


@pytest.mark.parametrize(
    "source",
    [
        "org/name@v1",
        "hf://org/name@v1/m.gguf",
        "ollama://localhost:5000/me/tiny:8b",
        "ollama://tiny:8b",
        "http://minio:9000/org/name@v1.2/m@2.gguf",
        "http://127.0.0.1:8000/me@example.com/m",
        "runs/a:b@c?#1/m.gguf",
    ],
)
def test_what_is_no_secret_stays(source):
    assert without_secrets(source) == source


def test_a_message_keeps_its_other_words():
    message = "403 for url 'https://me:pw@example.com/m?sig=x'. Why? See https://example.com/help."
    assert without_secrets_in(message) == "403 for url 'https://example.com/m'. Why? See https://example.com/help."


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_password_is_sent_as_it_was_typed(site, password):
    assert_holds_arrays(open_checkpoint(signed(site, single(site.root).name, password)))
    basic = f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"
    assert site.requests[0] == ("/model.safetensors?sig=SECRET", basic)


@pytest.mark.parametrize("password", ["123/SECRET", "p@ss/SECRET", "SECRET/a@b/SECRET"])
def test_a_password_with_two_readings_goes_to_no_host(site, password, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    message = error_of(signed(site, single(site.root).name, password))
    assert message.startswith(f"{site.url}/model.safetensors is ambiguous")
    assert "%2F" in message


def test_results_have_no_secrets(site, tmp_path):
    copy_safetensors("mistral", site.root / "m")
    source, want = signed(site, "m/model.safetensors"), f"{site.url}/m/model.safetensors"
    report, unreadable = enginecheck.check_many([source, signed(site, "absent.gguf")])
    difference, fixed = enginecheck.diff(source, source), enginecheck.fix(source, dry_run=True)
    verified = enginecheck.verify(source, against=source, tokens=4)
    with pytest.raises(enginecheck.Refused) as refused:
        enginecheck.load(source, target="minimal")
    assert {report.source, difference.a, difference.b, fixed.source, verified.source, verified.reference} == {want}
    assert f"refuses {want}:" in str(refused.value)
    for each in (report, unreadable, difference, fixed, verified, refused.value):
        assert b"SECRET" not in pickle.dumps(each)
    assert "SECRET" not in repr([open_checkpoint(source), expand_source(source)])


@pytest.mark.parametrize("option", ["source", "target", "config", "base", "adapter"])
@pytest.mark.parametrize("spell", [str, Path, " {}".format, lambda url: url.replace("http", "hf")])
def test_errors_have_no_secrets(site, option, spell):
    options = {"source": fixture("llama"), option: spell(signed(site, "absent.json"))}
    with pytest.raises((enginecheck.CheckpointError, enginecheck.TargetError)) as caught:
        enginecheck.check(**options)
    assert "absent.json" in str(caught.value)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_an_adapter_at_a_signed_url(site):
    lora(site.root / "lora")
    adapter = signed(site, "lora/adapter_model.safetensors")
    assert enginecheck.check(fixture("llama"), adapter=adapter).admitted
    (site.root / "lora" / "adapter_config.json").unlink()
    with pytest.raises(enginecheck.CheckpointError, match=f"^{site.url}/lora/adapter_model.safetensors has no"):
        enginecheck.check(fixture("llama"), adapter=adapter)


@pytest.mark.parametrize(
    "line",
    [
        *(f"MODEL {flag} URL --format json" for flag in ("--target", "--config", "--base", "--adapter", "--output")),
        *(f"fix MODEL --dry-run {flag} URL --format json" for flag in ("--target", "--adapter", "--text-file")),
        *(f"verify MODEL {flag} URL --format json" for flag in ("--against", "--logits", "--text-file")),
        *("URL", "inspect URL", "run URL hello", "diff URL URL --format json", "fix URL --dry-run --format json"),
        *("targets show URL", "targets new --from URL", "inspect MODEL URL"),
    ],
)
def test_the_command_line_has_no_secrets(site, capfd, line):
    words = {"MODEL": str(fixture("llama")), "URL": signed(site, "absent.gguf")}
    assert invoke([words.get(word, word) for word in line.split()]) == 2
    printed = "".join(capfd.readouterr())
    assert "absent.gguf" in printed
    assert "SECRET" not in printed


def test_a_failed_hub_download_quotes_no_signature(hub):
    folder = open_checkpoint(f"hf://org/tiny/{single(hub.root).name}").folder
    target = "/cdn?Signature=" + "SECRET"
    hub.intercept = lambda each: each.answer(403) if each.path == target else each.answer(302, Location=target)
    with pytest.raises(enginecheck.CheckpointError, match="cannot be downloaded") as caught:
        folder.local_path("model.safetensors")
    assert "SECRET" not in json.dumps(traceback.format_exception(caught.value))
