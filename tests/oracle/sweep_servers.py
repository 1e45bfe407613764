"""`verify --endpoint` against real servers on loopback, each right or wrong in one way.

`python -m tests.oracle.sweep_servers SOURCE FOLDER [NAME...]`, with llama-server and ollama on PATH. SOURCE is
SmolLM2-135M-Instruct. FOLDER has its conversions 135M-F16.gguf, 135M-Q8_0.gguf, 135M-Q4_K_M.gguf and 135M-Q4_0.gguf,
and SmolLM2-360M-Instruct's 360M-F16.gguf.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import enginecheck

# SmolLM2's own template, in Go's syntax, and another model's.
CHATML = """{{ range $i, $m := .Messages }}{{ if and (eq $i 0) (ne $m.Role "system") }}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{ end }}<|im_start|>{{ $m.Role }}
{{ $m.Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
INST = "{{ range .Messages }}[INST] {{ .Content }} [/INST]{{ end }}"


@contextmanager
def running(command, route, environment=None):
    """Starts `command` on a free port, which `{}` stands for, and gives the address once `route` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {name: value.format(port) for name, value in (environment or {}).items()}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(each).format(port) for each in command], env=os.environ | settings, **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{route}", timeout=5):
                    break
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def llama_server(file, *flags):
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", "{}", "--offline", "-t", 1, "-c", 2048]
    return running([*command, *flags], "/health")


@contextmanager
def ollama(file, template=CHATML, stop="<|im_end|>"):
    with tempfile.TemporaryDirectory() as home:
        private = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        with running(["ollama", "serve"], "/api/version", private | {"OLLAMA_HOST": "127.0.0.1:{}"}) as address:
            lines = [f"FROM {file}", f'TEMPLATE """{template}"""', f'PARAMETER stop "{stop}"', "PARAMETER num_thread 1"]
            (modelfile := Path(home, "Modelfile")).write_text("\n".join(lines))
            environment = os.environ | private | {"OLLAMA_HOST": address}
            subprocess.run(["ollama", "create", "m", "-f", modelfile], env=environment, check=True, capture_output=True)
            yield address


# The server, its file and settings, and the checks that must fail.
CASES = {
    "llama-server F16": (llama_server, "135M-F16", (), set()),
    "llama-server Q8_0": (llama_server, "135M-Q8_0", (), set()),
    "llama-server Q4_K_M": (llama_server, "135M-Q4_K_M", (), set()),
    "llama-server Q4_0": (llama_server, "135M-Q4_0", (), set()),
    "llama-server 360M": (llama_server, "360M-F16", (), {"logprobs"}),
    "llama-server theta": (llama_server, "135M-F16", ("--rope-freq-base", 10000), {"logprobs"}),
    "llama-server template": (llama_server, "135M-F16", ("--chat-template", "chatml"), {"template"}),
    "llama-server no stop": (llama_server, "135M-F16", ("--ignore-eos",), {"stopping"}),
    "ollama F16": (ollama, "135M-F16", (), set()),
    "ollama Q4_K_M": (ollama, "135M-Q4_K_M", (), set()),
    "ollama 360M": (ollama, "360M-F16", (), {"logprobs"}),
    "ollama template": (ollama, "135M-F16", (INST,), {"template"}),
    "ollama stop": (ollama, "135M-F16", (CHATML, ","), {"stopping"}),
}


def main(source, folder, *names):
    wrong = 0
    for name in names or CASES:
        server, file, settings, expected = CASES[name]
        with server(Path(folder, f"{file}.gguf").resolve(), *settings) as address:
            found = enginecheck.verify(source, endpoint=f"http://{address}/v1", threads=1)
        faults = [each for each in found.checks if each.status != "passed"]
        failed = {each.code.removeprefix("endpoint.") for each in faults if each.status == "failed"}
        right = found.passed == (not expected) and failed == expected
        wrong += not right
        print(f"{'ok' if right else 'WRONG':6}{name}: KL {found.kl:.2g}, at most {found.max_kl or 0:.2g}")
        for each in (*found.by_prompt, *faults):
            print(f"        {each}")
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
