"""Mixed requests from eight clients at once: no wrong answer, no hang, and flat memory."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import enginecheck
from tests.serve.servers import ENDLESS, as_command, ask, roomy, sent, wait_for

CHATS, TEXTS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 2048
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3}
BAD = [b"", b"{", b"[1]", b"\xff", {"messages": 3}, {"messages": [], "n": 0}, {"functions": [{}]}]


def good_requests(source):
    """Bodies that share the starts of their prompts, each with what the library replies to it alone and uncached."""
    cases = []
    with enginecheck.load(source, threads=1) as engine:
        for number in range(40):
            system = {"role": "system", "content": f"Rule {number % 4}. " * (number % 5 * 12)}
            messages = [system, {"role": "user", "content": f"What is {number}?"}]
            settings = {"max_tokens": 4 + number % 13, "temperature": number % 2, "seed": number, "stop": "c"}
            schema = SCHEMA if number % 7 == 0 else None
            reply = engine.complete(messages, cache=False, schema=schema, **settings)
            shape = schema and {"type": "json_schema", "json_schema": {"name": "numbers", "schema": schema}}
            cases.append(({"messages": messages, "response_format": shape, **settings}, reply))
    return cases


def one_request(port, cases, number):
    draw = random.Random(number)
    (body, want), kind = draw.choice(cases), draw.random()
    if kind < 0.3:
        status, answer = ask(port, CHATS, body)
        got = answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"], answer["usage"]
    elif kind < 0.6:
        status, (*chunks, last) = ask(port, CHATS, body | {"stream": True, "stream_options": {"include_usage": True}})
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        got = text, chunks[-1]["choices"][0]["finish_reason"], last["usage"]
    elif kind < 0.8:  # it leaves during its body, before its answer, or during that
        when = draw.randrange(3)
        data = json.dumps(ENDLESS | {"stream": when == 2})
        with sent(port, TEXTS, data, {"Content-Length": str(len(data) + (when == 0))}) as connection:
            if when == 2:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: {")
        return
    else:
        long = {"messages": [{"role": "user", "content": "x" * draw.choice([CONTEXT, 100_000])}], "stream": True}
        status, answer = ask(port, CHATS, long if kind < 0.9 else draw.choice(BAD))
        assert (status, answer["error"]["code"] == "context_length_exceeded") == (400, kind < 0.9)
        return
    assert (status, *got[:2], got[2]["completion_tokens"]) == (200, want.text, want.finish_reason, len(want.ids))


def soak(port, cases, numbers):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: one_request(port, cases, number), numbers))
    wait_for(lambda: [ask(port, "/health")[1][name] for name in ("running", "waiting", "memory")] == [0, 0, 0])


def test_a_short_soak(started, tmp_path):
    source = roomy(tmp_path, context=CONTEXT)
    soak(started(source)[1], good_requests(source), range(100))


@pytest.mark.oracle
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_two_thousand_requests(tmp_path):
    source = roomy(tmp_path, context=CONTEXT)
    cases, sizes, files = good_requests(source), [], []
    with as_command(source) as (process, port):
        for start in range(0, 2000, 250):
            soak(port, cases, range(start, start + 250))
            sizes.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]))
            files.append(len(list(Path(f"/proc/{process.pid}/fd").iterdir())))
        process.terminate()
        assert process.wait(30) == 0
        assert len(process.stderr.readlines()) == 1  # the backend's name
    print(f"resident KiB after each 250 requests: {sizes}; open files: {files}")
    assert max(sizes[-2:]) - max(sizes[:3]) < 4 << 10
    assert files[-1] <= files[0] + 8
