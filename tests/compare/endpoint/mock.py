"""An OpenAI-compatible server on loopback over a tiny checkpoint, with the habits of real servers as options."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import enginecheck


@dataclass
class Habits:
    layout: str = "ids"  # of logprobs: "ids" (llama-server), "bytes" (Ollama), "legacy" (vLLM), "spelled" or "none"
    most_listed: int = 20
    after_sampling: bool = False  # logprobs after the temperature and a top-k of 8
    wraps_text: bool = False  # /completions applies the template and gives no logprobs, as Ollama's does
    lists_stop: bool = True
    obeys_bias: bool = True
    penalty: float = 0.0  # taken off the logits of tokens that were written already
    stop_ids: tuple = (2,)
    stop_text: str | None = None
    usage: bool = True
    context: int = 10**6  # longer prompts lose their start
    encode: object = None  # in place of the tokenizer
    render: object = None  # applied to what the template wrote
    models: tuple = ("tiny",)
    key: str | None = None
    intercept: object = None  # may answer a request first
    requests: list = field(default_factory=list)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(data)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def do_GET(self):
        habits, authorization = self.server.habits, self.headers.get("Authorization")
        self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        habits.requests.append((self.path, authorization, self.body))
        with suppress(ConnectionError):
            if habits.intercept and habits.intercept(self):
                return
            if habits.key and authorization != f"Bearer {habits.key}":
                self.answer(401, {"error": {"message": f"Incorrect key: {authorization}"}})
            elif self.path == "/v1/models":
                self.answer(200, {"data": [{"id": name} for name in habits.models]})
            elif self.body.get("model") not in habits.models:
                self.answer(404, {"error": {"message": "no such model or route"}})
            else:
                self.answer(200, completion(self.server.engine, habits, self.body))

    do_POST = do_GET


def completion(engine, habits, body):
    codec, chat = engine.tokenizer, "messages" in body
    text = body.get("prompt")
    if chat or habits.wraps_text:
        text = (habits.render or str)(codec.render(body.get("messages") or [{"role": "user", "content": text}]))
    ids = (habits.encode or codec.encode)(text)[-habits.context :]
    session, written, rows, finish = engine.session(), [], [], "length"
    random = np.random.default_rng(0)
    while len(written) < body["max_tokens"] and finish == "length":
        logits = session.feed(written[-1:] or ids).astype(float)
        scores = logits.copy()
        scores[written] -= habits.penalty
        for token, bias in body.get("logit_bias", {}).items() if habits.obeys_bias else ():
            scores[int(token)] += bias
        if habits.after_sampling:
            logits = np.where(scores >= np.sort(scores)[-8 if body["temperature"] else -1], scores, -np.inf)
            scores = logits + random.gumbel(size=len(logits))
        written.append(int(scores.argmax()))
        rows.append(logits - np.logaddexp.reduce(logits))
        if written[-1] in habits.stop_ids or (habits.stop_text and habits.stop_text in codec.decode(written[-1:])):
            finish = "stop"
    shown = written[:-1] if finish == "stop" else written
    reply = codec.decode(shown, skip_special=True)
    choice = {"finish_reason": finish, **({"message": {"content": reply}} if chat else {"text": reply})}
    top = min(body.get("top_logprobs" if chat else "logprobs", 0), habits.most_listed)
    if top and habits.layout != "none" and (chat or not habits.wraps_text):
        choice["logprobs"] = logprobs(codec.lexicon, habits, written if habits.lists_stop else shown, rows, top, chat)
    usage = {"prompt_tokens": len(ids), "completion_tokens": len(written)}
    return {"choices": [choice], "usage": usage if habits.usage else None}


def logprobs(lexicon, habits, tokens, rows, top, chat):
    spelling = {token: name for name, token in lexicon.tokens().items()}

    def entry(token, row):
        piece = b"" if token in lexicon.control and habits.layout != "legacy" else lexicon.piece(token)
        found = {"token": piece.decode(errors="replace"), "logprob": max(row[token], -9999.0)}
        extra = {"ids": {"id": token, "bytes": list(piece)}, "spelled": {"token": spelling[token]}}
        return found | extra.get(habits.layout, {"bytes": list(found["token"].encode())})

    content = [
        entry(token, row) | {"top_logprobs": [entry(int(each), row) for each in np.argsort(-row)[:top]]}
        for token, row in zip(tokens, rows, strict=False)
    ]
    if chat or habits.layout != "legacy":
        return {"content": content}
    return {
        "tokens": [each["token"] for each in content],
        "token_logprobs": [each["logprob"] for each in content],
        "top_logprobs": [{one["token"]: one["logprob"] for one in each["top_logprobs"]} for each in content],
    }


@contextmanager
def serving(source, **habits):
    """Gives the server, which has `url` and `habits`."""
    with enginecheck.load(source, threads=1) as engine, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.engine, server.habits = engine, Habits(**habits)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
