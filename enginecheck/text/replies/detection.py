"""Which layout a model's replies have, as its chat template shows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.replies import harmony
from enginecheck.text.replies.calls import FORMATS
from enginecheck.text.replies.layout import ReplyLayout
from enginecheck.text.replies.tagged import TaggedLayout

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_TAIL = 32  # tokens, which hold the last tag of a prompt

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "function": {"name": "probe", "arguments": {"key": "value"}}}
_CHAT: list[dict[str, Any]] = [{"role": "user", "content": "Hello."}, {"role": "assistant", "tool_calls": [_CALL]}]

_written: WeakKeyDictionary[Codec, str] = WeakKeyDictionary()


def find_layout(codec: Codec, prompt: Sequence[int], tools: bool) -> ReplyLayout | None:
    """The layout of a reply to a chat, or None if it is plain text. Raises TextError if `tools` cannot be served."""
    template = (codec.for_tools() if tools else codec).chat_template or ""
    written, tail = _written_call(codec) if tools else "", codec.decode(prompt[-_TAIL:]).rstrip()
    if harmony.CHANNEL in template and tail.endswith(harmony.START) and (not tools or harmony.SAMPLE in written):
        return harmony.HarmonyLayout()
    calls = next((each for each in FORMATS if each.sample in written), None)
    if tools and not calls:
        raise TextError(
            "tools are not supported for this chat template: it does not show them to the model, or does not write "
            "calls as Qwen, Hermes, Llama 3, Mistral or gpt-oss does"
        )
    tags = next((pair for pair in _TAGS if pair[1] in template or tail.endswith(pair[0])), None)
    if tags and not tail.endswith(tags[1]):
        return TaggedLayout(calls, tags, opened=tail.endswith(tags[0]))
    return TaggedLayout(calls) if calls else None


def _written_call(codec: Codec) -> str:
    """A chat with a call as the template writes it, without white space. Empty if it leaves the tools out."""
    if codec not in _written:
        text = ""
        with suppress(TextError):
            if "probe" in codec.render(_CHAT[:1], tools=_TOOLS):
                text = codec.render(_CHAT, tools=_TOOLS, add_generation_prompt=False)
        _written[codec] = "".join(text.split())
    return _written[codec]
