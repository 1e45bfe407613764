"""Logits from llama.cpp on the CPU, after its converter if need be. It runs in the engine's Python, under worker.py."""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

Forked = runpy.run_path(str(Path(__file__).parents[1] / "probing" / "forked.py"))["Forked"]

_MOST_ROUNDING = 0.3  # of the spread of the logits: more than int8 activations explain
_converter: dict[str, Any] = {}


def start(options: dict[str, Any]) -> dict[str, str]:
    child = Forked(lambda: import_module("llama_cpp"))  # a GPU's driver must not be loaded before a fork
    version = child.call("__getattribute__", "__version__")
    child.close()
    if path := options.get("converter"):
        path = os.path.join(path, "convert_hf_to_gguf.py") if os.path.isdir(path) else path
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        _converter.update(runpy.run_path(path))
        if not {"main", "ModelBase"} <= _converter.keys():
            raise ValueError(f"--converter must name llama.cpp's convert_hf_to_gguf.py, and {path} is not that")
        _ = import_module("transformers").AutoConfig  # imported once, and not in every child
    return {"version": version, "device": "cpu", "precision": "float32"}


def load(checkpoint: str, length: int) -> tuple[Any, Any]:
    folder = tempfile.TemporaryDirectory()
    if os.path.isdir(checkpoint):
        source, checkpoint = checkpoint, os.path.join(folder.name, "converted.gguf")
        Forked(_convert, Path(source), Path(folder.name, "twin"), checkpoint).close()
    return Forked(_Model, checkpoint, length, folder.name), folder


def run(model: tuple[Any, Any], ids: list[int], prefix: int) -> Any:
    return model[0].call("run", ids, prefix)


def unload(model: tuple[Any, Any]) -> None:
    model[0].close()
    model[1].cleanup()


def _convert(source: Path, staged: Path, output: str) -> None:
    """Run the converter with a stand-in vocabulary: it knows real ones by a hash, which no tiny one has."""
    staged.mkdir()
    for file in source.iterdir():
        if file.name != "tokenizer.json":
            (staged / file.name).symlink_to(file)
    config = json.loads((source / "config.json").read_bytes())
    size = (config.get("text_config") or config).get("vocab_size") or config["vocab_size"]
    tokens = [f"<{token:03d}>" for token in range(size)]
    # Gemma 3's converter cuts the embedding to the number of tokens in this file.
    (staged / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))

    def set_vocab(model: Any) -> None:
        model.gguf_writer.add_tokenizer_model("gpt2")
        model.gguf_writer.add_tokenizer_pre("gpt-2")
        model.gguf_writer.add_token_list(tokens)
        model.gguf_writer.add_token_merges(["a b"])

    base = _converter["ModelBase"]
    write = base.write

    def write_with_stand_in(model: Any) -> None:
        type(model).set_vocab = set_vocab
        write(model)

    base.write = write_with_stand_in
    sys.argv = ["convert_hf_to_gguf.py", str(staged), "--outfile", output, "--outtype", "f32", "--no-lazy"]
    _converter["main"]()


class _Model:
    """Failures raise an exception with no message, since llama.cpp prints its reason."""

    def __init__(self, path: str, length: int, scratch: str) -> None:
        self._api: Any = import_module("llama_cpp")
        self._path, self._length, self._scratch = path, length, scratch
        self._api.llama_backend_init()
        self._context = self._open(path)

    def run(self, ids: list[int], prefix: int) -> dict[str, Any]:
        """Narrow weights make llama.cpp round its activations, which would hide a small fault in a deep twin.

        So the logits come from the same values widened to float32, unless the file as stored is far from them.
        """
        np = import_module("numpy")
        stored = self._both_ways(self._context, ids, prefix)
        wide = self._both_ways(self._open(self._widened()), ids, prefix)
        errors = [np.median((stored[way] - wide[way]).std(1) / wide[way].std(1)) for way in wide]
        return wide if all(error < _MOST_ROUNDING for error in errors) else {**stored, "precision": "quantised"}

    def _widened(self) -> str:
        api, path = self._api, os.path.join(self._scratch, "float32.gguf")
        settings = api.llama_model_quantize_default_params()
        settings.ftype, settings.allow_requantize, settings.pure = api.LLAMA_FTYPE_ALL_F32, True, True
        if api.llama_model_quantize(os.fsencode(self._path), os.fsencode(path), ctypes.byref(settings)):
            raise ChildProcessError("llama.cpp could not widen the twin to float32")
        return path

    def _open(self, path: str) -> Any:
        api = self._api
        placement = api.llama_model_default_params()
        placement.n_gpu_layers = 0
        if not (model := api.llama_model_load_from_file(os.fsencode(path), placement)):
            raise RuntimeError
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = self._length
        settings.n_threads = settings.n_threads_batch = 1
        settings.type_k = settings.type_v = api.GGML_TYPE_F32
        settings.flash_attn_type = 0  # off: it computes in float16
        settings.offload_kqv = settings.op_offload = False
        if not (context := api.llama_init_from_model(model, settings)):
            raise RuntimeError
        return context

    def _both_ways(self, context: Any, ids: list[int], prefix: int) -> dict[str, Any]:
        api, np = self._api, import_module("numpy")
        size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(api.llama_get_model(context)))
        batch = api.llama_batch_init(len(ids), 0, 1)

        def feed(start: int, stop: int) -> Any:
            batch.n_tokens = stop - start
            for slot, position in enumerate(range(start, stop)):
                batch.token[slot], batch.pos[slot], batch.logits[slot] = ids[position], position, True
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, 0
            if api.llama_decode(context, batch):
                raise RuntimeError
            return np.ctypeslib.as_array(api.llama_get_logits(context), (stop - start, size)).copy()

        logits = feed(0, len(ids))
        api.llama_memory_clear(api.llama_get_memory(context), True)
        feed(0, prefix)
        return {"logits": logits, "decoded": np.concatenate([feed(at, at + 1) for at in range(prefix, len(ids))])}
