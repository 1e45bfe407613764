"""Stands in for the `ollama` program. $MOCK_FAULT picks a fault, and $MOCK_NOTES names a file for what it was told.

After a prompt that ends in token t, it shows the tokens 0 to 19, each with the logprob -(t + token).
"""

import json
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FAULT = os.environ.get("MOCK_FAULT")
IS_TWIN = Path(os.environ["HOME"], "is-twin")


def note(**facts):
    with open(os.environ["MOCK_NOTES"], "a") as file:
        print(json.dumps(facts), file=file)


def generate(request):
    if FAULT == "broken" or (FAULT in ("refuses", "panics", "traps", "starved") and IS_TWIN.exists()):
        if FAULT in ("panics", "traps"):
            print("panic: index out of range" if FAULT == "panics" else "SIGFPE: floating-point exception", flush=True)
            os._exit(2)
        if FAULT == "starved":
            return {"error": "model requires more system memory"}
        print("llama_model_load: error loading model: invalid n_rot", flush=True)
        return {"error": "unable to load model"}
    ids = [int(each) for each in re.findall(r"<(\d+)>", request.get("prompt", ""))]
    if not ids or request["options"]["seed"] == 0:  # as if it drew an end token
        return {}
    note(ids=ids)
    top = [{"token": f"<{token:03d}>", "logprob": -ids[-1] - token} for token in range(20)]
    return {"prompt_eval_count": len(ids) + (FAULT == "adds-bos"), "logprobs": [{"top_logprobs": top}]}


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"version": "0.0.1", "models": [{"size_vram": 1}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(generate(request) if self.path == "/api/generate" else {"tensors": [{"type": "Q4_K"}]})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if sys.argv[1] == "create":
    IS_TWIN.unlink(missing_ok=True)
    if "model_type" in Path("twin/config.json").read_text():
        IS_TWIN.touch()
elif FAULT == "ends":
    sys.exit("Error: no backend")
else:
    note(pid=os.getpid(), environment={key: os.environ[key] for key in os.environ if re.match("OLLAMA|HOME", key)})
    server = HTTPServer(("127.0.0.1", 0), Routes)
    print(f'msg="Listening on 127.0.0.1:{server.server_port} (version 0.0.1)"', flush=True)
    server.serve_forever()
