import pytest

from tests.loader.server import serving


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Errors quote paths. pytest's own holds the test's name, in which a test could find the word that it expects."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_caches):
    """The configured hub, which has one repository: org/tiny."""
    monkeypatch.setattr("enginecheck.loader.sources.remote.web.PAUSES", (0, 0, 0))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def site(tmp_path, hub):
    """Any other web server."""
    with serving(tmp_path / "site") as server:
        yield server
