"""Deadlines, rate limits, proxies, certificates and unfinished downloads, all on loopback."""

import os
import shutil
import ssl
import subprocess
import sys
import time
from itertools import count
from types import SimpleNamespace

import pytest
import truststore

from enginecheck.loader import open_checkpoint
from tests.loader.files import assert_holds_arrays, error_of, single
from tests.loader.server import serving

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
def slept(monkeypatch):
    """The client's clock: each look at it takes a second, and a pause is only recorded."""
    ticks, pauses = count(), []
    clock = SimpleNamespace(monotonic=lambda: next(ticks) + sum(pauses), sleep=pauses.append)
    for module in ("web", "connections"):
        monkeypatch.setattr(f"enginecheck.loader.sources.remote.{module}.time", clock)
    return pauses


@pytest.mark.parametrize(
    ("start", "drip"),
    [
        (b"HTTP/1.1 200 ", b"O"),
        (b"HTTP/1.1 200 OK\r\nServer: ", b"x"),
        (CHUNKED + b"1;", b"x"),
        (CHUNKED + b"0\r\nTrailer: ", b"x"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n", b"x"),
    ],
)
def test_an_answer_that_drips_has_a_deadline(site, slept, start, drip):
    def answer(handler):
        handler.wfile.write(start)
        for _ in range(5000):
            handler.wfile.write(drip)
            time.sleep(0.001)
        return True

    site.intercept = answer
    assert "the server is too slow" in error_of(f"{site.url}/m.gguf")


def test_the_hubs_rate_limit_is_waited_out(hub, slept):
    single(hub.root)
    limits = ['"api";r=0;t=240']
    hub.intercept = lambda handler: limits and handler.answer(429, RateLimit=limits.pop())
    assert_holds_arrays(open_checkpoint("org/tiny"))
    assert slept == [241]
    limits.append('"api";r=0;t=3600')
    assert "rate limit is reached (HTTP 429). Try again in 3,601 s" in error_of("org/tiny")
    limits.append('"api";r=7;t=240')  # so the 429 has another cause
    assert_holds_arrays(open_checkpoint("org/tiny"))
    assert slept == [241, 0]


def test_all_proxy(site, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    source = f"{site.url}/{single(site.root).name}"
    with serving(site.root) as proxy:
        for address in (proxy.url, proxy.url.removeprefix("http://")):
            monkeypatch.setenv("ALL_PROXY", address)
            assert_holds_arrays(open_checkpoint(source))
        assert (proxy.requests[0][0], site.requests) == (source, [])
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http://", "socks5://me:SECRET@"))
        message = error_of(source)
        assert ("ALL_PROXY names a socks5 proxy" in message, "SECRET" in message) == (True, False)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert_holds_arrays(open_checkpoint(source))
        assert not site.requests
        proxy.requests.clear()
        monkeypatch.delenv("HTTP_PROXY")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert_holds_arrays(open_checkpoint(source))
        assert not proxy.requests


@pytest.fixture
def secure(site, tmp_path, monkeypatch):
    """A checkpoint's https URL, and the certificate that vouches for it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ca.pem -subj /CN=test"
    subprocess.run(["openssl", *command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, cwd=tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with serving(site.root, tls) as server:
        yield f"{server.url}/{single(site.root).name}", str(tmp_path / "ca.pem")


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_certificates_from_a_variable(secure, monkeypatch, name):
    source, certificate = secure
    assert "name it in SSL_CERT_FILE" in error_of(source)
    monkeypatch.setenv(name, certificate)
    monkeypatch.setenv("no_proxy", "*")
    assert_holds_arrays(open_checkpoint(source))
    assert "mismatch" in error_of(source.replace("127.0.0.1", "localhost"))
    monkeypatch.setenv(name, __file__)
    assert f"{name} names {__file__}, which has no PEM certificates" in error_of(source)


def test_certificates_from_the_systems_store(secure, monkeypatch):
    source, certificate = secure
    system = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    system.load_verify_locations(certificate)
    monkeypatch.setattr("truststore.SSLContext", lambda protocol: system)
    assert open_checkpoint(source).files == ["model.safetensors"]


def test_only_a_dead_download_is_removed(site, tmp_path):
    source, cache = f"{site.url}/{single(site.root).name}", tmp_path / "cache/enginecheck/downloads"
    script = """if True:
        import sys
        from enginecheck.loader import open_checkpoint
        open_checkpoint(sys.argv[1]).folder.local_path("model.safetensors", lambda *_: input("downloading\\n"))
    """

    def download():
        open_checkpoint(source).folder.local_path("model.safetensors")
        return {path.name for path in cache.glob("*.partial")}

    with subprocess.Popen(
        [sys.executable, "-c", script, source], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline() == b"downloading\n"
        [live] = cache.iterdir()
        for name in ("recent.partial", "old.partial"):  # of a writer that takes no lock
            (cache / name).mkdir()
        for path in (cache / "old.partial", live, live / "file"):
            os.utime(path, (0, 0))
        assert download() == {live.name, "recent.partial"}
        other.kill()
    assert download() == {"recent.partial"}
