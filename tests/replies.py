"""Tokenizers, templates and tools for the tests of replies. The templates are ours, and write only a call's form."""

import json

import numpy as np
from tokenizers import Tokenizer

from enginecheck.loader import open_checkpoint
from enginecheck.text.codec import Codec
from enginecheck.text.replies.parts import Delta
from enginecheck.text.replies.reader import ReplyReader
from fixtures.text import cases

MARKERS = """<think> </think> <tool_call> </tool_call> [THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS] <|python_tag|>
<|start|> <|channel|> <|constrain|> <|message|> <|end|>""".split()  # noqa: SIM905

QUESTION = [{"role": "user", "content": "Is it warm?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "unit": {"type": "string", "enum": ["C", "F"], "description": "A unit."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2, "description": "Which."},
        "wind": {"type": "boolean", "description": "With wind."},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}},
}
CLOCK = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"get": CLOCK, "get_weather": WEATHER}


def tools(strict=False):
    extra = {"strict": True} if strict else {}
    return [
        {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema, **extra}}
        for name, schema in SCHEMAS.items()
    ]


def _template(call, ending=""):
    calls = "{% for c in m.tool_calls or () %}{% set f = c.function %}" + call + "{% endfor %}"
    return "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}" + ending


_NAME, _ARGUMENTS = '{"name": "{{ f.name }}", ', "{{ f.arguments | tojson }}"
_HERMES = "<tool_call>" + _NAME + '"arguments": ' + _ARGUMENTS + "}</tool_call>"
_ELEMENTS = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
_HARMONY = "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
TEMPLATES = {
    "hermes": _template(_HERMES, "{# </think> #}"),
    "elements": _template("<tool_call><function={{ f.name }}>" + _ELEMENTS + "</function></tool_call>", "<think>\n"),
    "llama": _template("<|end_header_id|>" + _NAME + '"parameters": ' + _ARGUMENTS + "}<|eot_id|>"),
    "mistral-list": _template("[TOOL_CALLS] [" + _NAME + '"arguments": ' + _ARGUMENTS + "}]"),
    "mistral-id": _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS),
    "mistral": _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS, "{# [/THINK] #}"),
    "harmony": _template(_HARMONY + _ARGUMENTS + "<|call|>", "<|start|>assistant"),
    "plain": "{% for m in messages %}{{ m.content }}{% endfor %}",
}


def make_codec(folder, kind="bytes", markers=True, **settings):
    """With `markers`, each of those is a control token. Without, a model must spell them."""
    tokenizer = Tokenizer.from_str(cases.tokenizer_json(kind))
    tokenizer.add_special_tokens(MARKERS if markers else [])
    settings = {"bos_token": "<s>", "eos_token": "</s>", **settings}
    return Codec(open_checkpoint(cases.write_folder(folder, "other", settings, {"tokenizer.json": tokenizer.to_str()})))


def reader(codec, template_args=None, **asked):
    ids = codec.prompt_ids(QUESTION, tools=asked.get("tools"), template_args=template_args)
    return ReplyReader(codec, ids, codec.lexicon.size + 3, **asked)


def joined(deltas):
    """The text, the reasoning, and each call's name and arguments."""
    calls = [(call.name, json.loads(call.arguments)) for each in deltas for call in each.tool_calls]
    return Delta("".join(each.text for each in deltas), "".join(each.reasoning for each in deltas), calls)


def read(codec, text, **asked):
    """What a reader makes of a text, which any constraint must allow, piece by piece."""
    one, deltas = reader(codec, **asked), []
    for token in codec.encode(text, add_special=False):
        deltas.append(one.add(token))
    assert (allowed := one.allowed()) is None or allowed[list(codec.stop_ids)].all()
    return [*deltas, one.finish()]


def drawn(codec, seed, **asked):
    """The reply of a model that writes at random, but likes markers and what ends a string or a reply."""
    one, random, deltas = reader(codec, **asked), np.random.default_rng(seed), []
    weights = np.ones(codec.lexicon.size + 3)
    weights[list(codec.lexicon.added)] = 12
    weights[[token for token in range(len(weights)) if codec.lexicon.piece(token) in (b'"', b"}", b"]", b",")]] = 25
    closers = [codec.encode(f"\n{text}", add_special=False) for text in ("</parameter>", "</think>")]
    waiting = []
    for _ in range(5000):
        allowed = one.allowed()
        if not waiting and allowed.mean() > 0.5 and random.random() < 0.1:
            waiting = list(closers[random.integers(2)])
        if not waiting or not allowed[token := waiting.pop(0)]:
            token, waiting = int(random.choice(len(weights), p=weights * allowed / (weights @ allowed))), []
        if token in codec.stop_ids:
            return joined([*deltas, one.finish()])
        deltas.append(one.add(token))
    raise AssertionError("the reply does not end")
