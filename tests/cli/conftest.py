from typing import NamedTuple

import pytest

from enginecheck.cli import invoke
from tests.cli.documents import valid_json


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return valid_json(self.out)

    @property
    def words(self):
        """Standard output without its layout."""
        return " ".join(self.out.split())


@pytest.fixture
def cli(capsysbinary, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty project."""
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        code = invoke(list(map(str, arguments)))
        out, err = (data.decode() for data in capsysbinary.readouterr())
        assert "Traceback" not in err
        return Result(code, out, err)

    return run


@pytest.fixture
def offline(monkeypatch):
    """A name that is taken for a hub id by mistake then fails at once."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
