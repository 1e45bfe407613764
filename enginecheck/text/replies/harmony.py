"""gpt-oss's reply, in the Harmony format: messages, each with a header that gives its channel and its recipient."""

import re

from enginecheck.text.replies.contract import Contract, Function
from enginecheck.text.replies.cursor import MalformedCall, Reading, ReplyCursor
from enginecheck.text.replies.lark import ANYTHING, json_arguments, json_value, literal
from enginecheck.text.replies.layout import Transcript

START, CHANNEL, MESSAGE, END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
SAMPLE = f'{START}to=functions.probe{CHANNEL}commentaryjson{MESSAGE}{{"key":"value"}}<|call|>'

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_JSON_MESSAGE = "/( ?(<\\|constrain\\|>)?json)?<\\|message\\|>/"


class HarmonyLayout:
    """The channel `analysis` is reasoning. `final` is the answer, and so is `commentary` that has no recipient."""

    def read(self, cursor: ReplyCursor, contract: Contract, out: Transcript) -> Reading[None]:
        """As `ReplyLayout.read`."""
        has_reasoning = False
        while (header := (yield from _header(cursor))) is not None:
            start, recipient = cursor.at, _RECIPIENT.search(header)
            if recipient and contract.may_call:
                try:
                    out.calls([(recipient[1], (yield from cursor.take_json("{")))])
                    yield from cursor.skip("<|call|>")
                    yield from cursor.skip(END)
                    continue
                except (ValueError, RecursionError):
                    cursor.at = start
            if f"{CHANNEL}analysis" in header:
                out.reasoning("\n" * has_reasoning)
                has_reasoning = True
                yield from cursor.copy_until(END, out.reasoning)
            elif contract.schema is not None:  # here an end marker is part of a string
                break
            else:
                out.text("\n" * out.has_text)
                yield from cursor.copy_until(END, out.text)
            yield from cursor.skip(END)
            yield from cursor.skip_blanks()
        yield from cursor.copy_rest(out.text)

    def grammar(self, contract: Contract) -> str:
        """As `ReplyLayout.grammar`. A call ends the turn, so there is at most one."""
        answers = [_call(each) for each in contract.functions.values()] if contract.may_call else []
        if contract.choice != "required":
            text = f"{literal(MESSAGE)} TEXT?"
            body = text if contract.schema is None else f"{_JSON_MESSAGE} {json_value(contract.schema)}"
            answers.append(f"{literal(f'{CHANNEL}final')} {body}")
        rules = [
            f"start: (thought {literal(START)})? answer",
            f"thought[lazy]: {literal(f'{CHANNEL}analysis{MESSAGE}')} {ANYTHING} {literal(END)}",
            "answer: " + " | ".join(answers),
            f"TEXT: {ANYTHING} & ~({ANYTHING} {literal(END)} {ANYTHING})",
        ]
        return "\n".join(rules)


def _header(cursor: ReplyCursor) -> Reading[str | None]:
    """None if no message comes next. A header that the reply's end cuts short is dropped."""
    for opening in ("<|start|>", CHANNEL, MESSAGE, "to="):
        if (yield from cursor.sees(opening)):
            try:
                return (yield from cursor.take_until(MESSAGE))
            except MalformedCall:
                cursor.at = len(cursor.text)
    return None


def _call(function: Function) -> str:
    """The template puts the recipient before the channel, and the model mostly after it."""
    recipient, channel = f" to=functions.{function.name}", f"{CHANNEL}commentary"
    headers = f"{literal(recipient + channel + ' ')} | {literal(channel + recipient + ' ')}"
    return f"({headers}) {_JSON_MESSAGE} {json_arguments(function)}"
