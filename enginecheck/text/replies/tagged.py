"""The usual reply: reasoning between two tags, then an answer with tool calls in it."""

from typing import NamedTuple

from enginecheck.text.replies.calls import LLAMA_START, CallFormat
from enginecheck.text.replies.contract import Contract
from enginecheck.text.replies.cursor import Reading, ReplyCursor
from enginecheck.text.replies.lark import ANYTHING, GAP, json_value, literal
from enginecheck.text.replies.layout import Transcript


class TaggedLayout(NamedTuple):
    """`tags` are those around reasoning, if the model may reason. With `opened`, the prompt ends in the first."""

    calls: CallFormat | None = None
    tags: tuple[str, str] | None = None
    opened: bool = False

    def read(self, cursor: ReplyCursor, contract: Contract, out: Transcript) -> Reading[None]:
        """As `ReplyLayout.read`."""
        if self.tags and (self.opened or (yield from cursor.skip(self.tags[0]))):
            yield from cursor.skip_blanks()
            yield from cursor.copy_until(self.tags[1], out.reasoning)
            yield from cursor.skip(self.tags[1])
            yield from cursor.skip_blanks()
        if contract.schema is not None:
            yield from cursor.skip_blanks()
        if self.calls and contract.may_call:
            while (yield from _read_calls(self.calls, cursor, contract, out)):
                pass
            if self.calls.opener and contract.schema is None:  # in a JSON answer, an opener is part of a string
                yield from _read_among_text(self.calls, cursor, contract, out)
            if out.has_calls:
                yield from cursor.skip_blanks()
        yield from cursor.copy_rest(out.text)

    def grammar(self, contract: Contract) -> str:
        """As `ReplyLayout.grammar`. A lazy rule ends at the first place where it can."""
        rules, thought, free, answers = [], "", ANYTHING, []
        if self.tags:
            opening = "" if self.opened else f"{GAP}? {literal(self.tags[0])}"
            rules.append(f"thought[lazy]: {opening} {ANYTHING} {literal(self.tags[1])}")
            thought = "thought" if self.opened else "thought?"
            free += f" & ~(/\\s*/ {literal(self.tags[0])} {ANYTHING})"
        calls = self.calls if contract.functions else None
        in_text = contract.schema is None and contract.choice != "required"
        if calls and contract.may_call:
            if not calls.opener and contract.schema is not None and contract.choice == "auto":
                raise ValueError("this model writes calls as bare JSON: with a schema, tool_choice cannot be auto")
            more = f"({literal(calls.between)} call)*" if calls.between and contract.parallel else ""
            lead = "lead" if calls.opener and in_text else f"{GAP}? {literal(calls.opener) if calls.opener else ''}"
            answers.append(f"{lead} {calls.around[0]} call {more} {calls.around[1]}")
            rules.append("call: " + " | ".join(map(calls.rule, contract.functions.values())))
            rules.append(f'bare[lazy]: {ANYTHING} "\\n</parameter>"')
            rules += [f"lead[lazy]: FREE {literal(calls.opener)}"] * bool(calls.opener)
        if in_text and calls:
            begun = f"{ANYTHING} {literal(calls.opener)}" if calls.opener else LLAMA_START
            rules.append(f"TEXT: FREE & ~({begun} {ANYTHING})")
            answers.append("TEXT?")
        elif contract.schema is not None and contract.choice != "required":
            answers.append(f"{GAP}? {json_value(contract.schema)}")
        return "\n".join([f"start: {thought} answer", "answer: " + " | ".join(answers), f"FREE: {free}", *rules])


def _read_calls(calls: CallFormat, cursor: ReplyCursor, contract: Contract, out: Transcript) -> Reading[bool]:
    """Whether calls come next. If not, the cursor stays."""
    start = cursor.at
    try:
        yield from cursor.expect(calls.opener)
        out.calls((yield from calls.read(cursor, contract)))
    except (ValueError, RecursionError):
        cursor.at = start
    return cursor.at != start


def _read_among_text(calls: CallFormat, cursor: ReplyCursor, contract: Contract, out: Transcript) -> Reading[None]:
    while True:
        if out.has_calls and not out.has_text:
            yield from cursor.skip_blanks()
        if not (yield from cursor.copy_until(calls.opener, out.text)):
            return
        if not (yield from _read_calls(calls, cursor, contract, out)):
            start = cursor.at
            yield from cursor.skip(calls.opener)
            out.text(cursor.text[start : cursor.at])
