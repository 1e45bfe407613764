"""Our tokenizers against the recorded answers of llama.cpp and transformers."""

import shutil

import pytest

from enginecheck.loader import open_checkpoint
from enginecheck.text.codec import Codec
from fixtures.text import cases

GGUF, FOLDERS = cases.gguf_cases(), cases.folder_cases()


def answer(reference, case):
    return next(each for names, each in cases.recorded(reference).items() if case in names.split(";"))


@pytest.mark.parametrize("case", GGUF)
def test_gguf_matches_llama_cpp(case, gguf_file):
    codec, want = Codec(gguf_file(GGUF[case])), answer("llama_cpp", case)
    assert [codec.encode(text) for text in cases.TEXTS] == want["ids"]
    assert sorted(codec.stop_ids) == want["stop_ids"]
    decoder = codec.decoder(codec.encode("a"))
    assert "".join(map(decoder.add, want["ids"][3] + want["ids"][5])) == want["generated"]


@pytest.mark.parametrize("case", FOLDERS)
def test_files_match_transformers(case, tmp_path):
    folder = cases.write_folder(tmp_path / "model", *FOLDERS[case])
    codec, want = Codec(open_checkpoint(folder)), answer("transformers", case)
    shutil.rmtree(folder)
    assert [codec.encode(text) for text in cases.TEXTS] == want["ids"]
    assert [codec.decode(ids) for ids in want["ids"]] == want["decoded"]
    assert codec.decode(want["ids"][-1], skip_special=True) == want["generated"]
    assert (codec.prompt_ids(cases.CHAT) if codec.chat_template else None) == want.get("chat")
