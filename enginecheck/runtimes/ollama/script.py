"""Logprobs from a private Ollama server. It runs under probing/worker.py.

Ollama gives only the top 20 logprobs of a token that it generates, so each position takes a request.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_checkpoints = runpy.run_path(str(Path(__file__).with_name("checkpoints.py")))
_text_of = _checkpoints["text_of"]

_NAME = "twin"
_PREFILLS = 12  # each takes a pass over the whole prompt
_MOST_DRAWS = 20
_ABORT = re.compile(r"^(panic|SIG(ABRT|BUS|FPE|SEGV)): ", re.MULTILINE)
_ERROR_LINE = re.compile(rf"error loading model|GGML_ASSERT|{_ABORT.pattern}|\.c(pp)?:\d+: ")
_STARVED = re.compile(r"more system memory|out of memory|signal: killed|unable to allocate|timed out waiting")


class _Server:
    """`ollama serve` with a home and a store of its own, on a loopback port that the system picks."""

    def __init__(self, scratch: str) -> None:
        program = shutil.which("ollama", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
        if not program:
            sys.exit("there is no `ollama` on the PATH")
        self.program, self._home, self.has_run = program, Path(scratch, "home"), False
        self._home.mkdir()
        self.environment = {
            **os.environ,
            "HOME": str(self._home),
            "OLLAMA_MODELS": str(self._home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_DEBUG": "0",
            "OLLAMA_KV_CACHE_TYPE": "f16",
            "OLLAMA_NUM_PARALLEL": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        self.start()

    def start(self) -> None:
        """Only this server's own log names the port, so no request can reach another."""
        self._log, self._seen = self._home / "server.log", 0
        with self._log.open("wb") as log:
            environment = {**self.environment, "OLLAMA_HOST": "127.0.0.1:0"}
            self.process = subprocess.Popen([self.program, "serve"], stdout=log, stderr=log, env=environment)
        while not (found := re.search(r"Listening on (127\.0\.0\.1:\d+)\s", self.said())):
            if self.process.poll() is not None:
                sys.exit(f"{self.said()}`ollama serve` ended with status {self.process.returncode}")
            time.sleep(0.02)
        self.environment["OLLAMA_HOST"] = found[1]

    def said(self) -> str:
        """What the server has printed since `forget`."""
        return self._log.read_bytes()[self._seen :].decode(errors="replace")

    def forget(self) -> None:
        self._seen = self._log.stat().st_size

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Raises RuntimeError with Ollama's own error."""
        connection = http.client.HTTPConnection(self.environment["OLLAMA_HOST"])
        try:
            connection.request("POST" if body else "GET", f"/api/{route}", json.dumps(body) if body else None)
            reply = json.load(connection.getresponse())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RuntimeError(f"no answer from /api/{route}: {error}") from None
        finally:
            connection.close()
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply


_servers: list[_Server] = []


def start(options: dict[str, Any]) -> dict[str, str]:
    _servers.append(_Server(options["scratch"]))
    return {"version": _servers[0].ask("version")["version"], "device": "cpu", "precision": "float16"}


def load(checkpoint: str, length: int) -> dict[str, Any]:
    _servers[0].forget()
    try:
        return _create(Path(checkpoint), length)
    except RuntimeError as error:
        raise _blamed(error) from None


def run(model: dict[str, Any], ids: list[int], prefix: int) -> dict[str, Any]:
    try:
        logits = []
        for stop in range(max(2, len(ids) - _PREFILLS + 1), len(ids) + 1):
            _next_token(model, [int(not ids[0])])  # a prompt that starts otherwise empties the cache
            logits.append(_next_token(model, ids[:stop]))
        _next_token(model, [int(not ids[0])])
        # Each prompt is the cached one and one more token.
        decoded = [_next_token(model, ids[:stop]) for stop in range(prefix, len(ids) + 1)][1:]
        on_gpu = any(each.get("size_vram") for each in _servers[0].ask("ps")["models"])
    except RuntimeError as error:
        raise _blamed(error) from None
    _servers[0].has_run = True
    return {"logits": logits, "decoded": decoded, "device": "gpu" if on_gpu else "cpu", "precision": model["precision"]}


def _create(checkpoint: Path, length: int) -> dict[str, Any]:
    """`ollama create`, and load the result."""
    server = _servers[0]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "twin.gguf" if checkpoint.is_file() else "twin")
        size = _checkpoints["copy_gguf" if checkpoint.is_file() else "copy_safetensors"](checkpoint, source)
        Path(folder, "Modelfile").write_text(f"FROM ./{source.name}\n")
        command = [server.program, "create", _NAME]
        done = subprocess.run(command, cwd=folder, env=server.environment, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr.rpartition("Error: ")[2].strip())
    types = {tensor["type"] for tensor in server.ask("show", {"model": _NAME}).get("tensors", ())}
    model = {
        "size": size,
        "precision": "quantised" if types - {"F32", "F16", "BF16"} else "bfloat16" if "BF16" in types else "float16",
        "options": {"num_ctx": length + 2, "num_batch": length + 2, "num_thread": 1},
    }
    server.ask("generate", {"model": _NAME, "stream": False, "options": model["options"]})
    return model


def _next_token(model: dict[str, Any], ids: list[int]) -> list[float]:
    """The logprobs after `ids`, with NaN for those that Ollama does not show."""
    prompt = "".join(map(_text_of, ids))
    request = {"model": _NAME, "prompt": prompt, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
    for seed in range(_MOST_DRAWS):
        # An end token comes with no logprobs. They are taken before sampling, so draw at random until another comes.
        sampling = {"num_predict": 1, "temperature": 1000, "top_k": 0, "top_p": 1, "seed": seed}
        reply = _servers[0].ask("generate", {**request, "options": {**model["options"], **sampling}})
        if reply.get("prompt_eval_count", len(ids)) > len(ids):
            raise ChildProcessError(f"Ollama made {reply['prompt_eval_count']} tokens of a prompt of {len(ids)}")
        if reply.get("logprobs"):
            shown = {each["token"]: each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]}
            return [shown.get(_text_of(token), float("nan")) for token in range(model["size"])]
    raise RuntimeError("it gives no logprobs")


def _blamed(error: RuntimeError) -> Exception:
    """Ollama's objection to the checkpoint, or ChildProcessError if it lacks memory or cannot run a plain Llama."""
    server = _servers[0]
    said = server.said()
    print(said, file=sys.stderr)
    # A reply often says only that loading failed, and the log why.
    reason = next((line.strip() for line in said.splitlines() if _ERROR_LINE.search(line)), str(error))
    if _STARVED.search(f"{error} {reason}"):
        return ChildProcessError(reason)
    try:
        server.ask("version")
    except RuntimeError:
        if not _ABORT.search(said):
            return ChildProcessError(f"`ollama serve` stopped answering: {reason}")
        server.process.kill()
        server.process.wait()
        server.start()  # it converts and reads vocabularies in its own process, so a checkpoint can end it
    if not server.has_run:
        try:
            with tempfile.TemporaryDirectory() as folder:
                _next_token(_create(_checkpoints["write_plain_llama"](Path(folder)), 4), [3, 4])
        except RuntimeError as other:
            return ChildProcessError(f"Ollama cannot run a plain Llama either: {other}")
        server.has_run = True
    return RuntimeError(reason)
