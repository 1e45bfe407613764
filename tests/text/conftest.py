import pytest

from enginecheck.loader import open_checkpoint
from fixtures.text import cases


@pytest.fixture
def folder(tmp_path):
    """Opens a safetensors checkpoint with these files and tokenizer settings."""

    def build(files=None, **settings):
        files = {"tokenizer.json": cases.tokenizer_json()} | (files or {})
        present = {name: content for name, content in files.items() if content is not None}
        return open_checkpoint(
            cases.write_folder(tmp_path / str(len(list(tmp_path.iterdir()))), "llama", settings, present)
        )

    return build


@pytest.fixture
def gguf_file(tmp_path):
    """Opens a GGUF file with this metadata."""
    return lambda metadata: open_checkpoint(cases.write_gguf(tmp_path / "vocabulary.gguf", metadata))
