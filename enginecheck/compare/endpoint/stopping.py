"""Whether the server stops at the checkpoint's stop tokens, and nowhere else."""

from collections.abc import Iterator

from enginecheck.compare.endpoint import prompts
from enginecheck.compare.endpoint.continuations import Continuations
from enginecheck.compare.endpoint.forcing import Forced, Position
from enginecheck.compare.endpoint.server import Declined
from enginecheck.refusals import Findings
from enginecheck.refusals.verification import ServerCheck
from enginecheck.refusals.words import counted, listed, shown
from enginecheck.text.codec import Codec

STOPPING = "endpoint.stopping"

# llama.cpp stops at a token that ends a document by its name, which no conversion can turn off and no reply misses.
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>")
_MOST_FORCED = 8  # stop tokens
_TIE = 0.02  # nats
_SAMPLED = 10.0  # nats: at temperature 1, a server may draw a token so far behind its best


def check_stopping(replies: Continuations, codec: Codec, findings: Findings) -> tuple[ServerCheck, list[str]]:
    """The check, and the stop tokens at which the server was never seen to stop."""
    stops = codec.stop_ids
    positions = [position for each in replies.forced for position in each.positions if position.ids]
    sampler = _SAMPLED if replies.after_sampling else _sampler_slack(positions, codec, findings)
    rounding = 2 * max((abs(each.ours[0] - each.theirs[0]) for each in positions), default=0)
    document_ends = [token for token, name in codec.lexicon.added.items() if name in _DOCUMENT_ENDS]
    faults: list[str] = []
    seen: set[int] = set()
    for each in replies.forced:
        faults += _missed_stops(each, codec, sampler)
        if each.reply.finish_reason != "stop" or each.after is None:
            continue
        # Some servers list the stop token. For the others, it is the checkpoint's likeliest one at that place.
        written = [position.chosen for position in each.positions]
        ends = [token for token in (*stops, *document_ends) if 0 <= token < len(each.after)]
        likely = [token for token in ends if each.after[token] >= each.after.max() - sampler - rounding]
        token = written[-1] if written and written[-1] in ends else max(likely, key=each.after.item, default=None)
        if token is None:
            last, best = shown(codec.decode(written[-3:]), 40), _named(codec, int(each.after.argmax()))
            faults.append(f'it stops after "{last}", where the checkpoint goes on with {best}')
        elif token in stops:
            seen.add(token)
        else:
            findings.note("endpoint.extra-stop", f"the server also stops at {_named(codec, token)}")
    for token in sorted(stops - seen)[:_MOST_FORCED]:
        if (stopped := _stops_when_forced(replies, codec, token)) is not None:
            seen.add(token)
            faults += [] if stopped else [f"it goes on after the stop token {_named(codec, token)}"]
    if faults:
        return ServerCheck(STOPPING, "failed", "; ".join(list(dict.fromkeys(faults))[:3])), []
    if not positions:
        return ServerCheck(STOPPING, "unseen", "without logprobs, the place of a stop cannot be judged"), []
    if stops and not seen:
        return ServerCheck(STOPPING, "unseen", "no reply reached a stop token, and logit_bias did not force one"), []
    reached, missing = ([_named(codec, token) for token in sorted(each)] for each in (seen, stops - seen))
    message = f"it stops at {listed(reached)}, and not early" if seen else "it does not stop early"
    return ServerCheck(STOPPING, "passed", message), missing


def _sampler_slack(positions: list[Position], codec: Codec, findings: Findings) -> float:
    """How far behind its best token the server may choose: a penalty moves stops about as much as other tokens."""
    gaps = [_gap(each) for each in positions if each.ids[0] not in codec.stop_ids]
    if moved := sum(gap > _TIE for gap in gaps):
        what = f"at temperature 0 the server passed over its best token {counted(moved, 'time')} in {len(gaps):,}"
        findings.note("endpoint.not-greedy", f"{what}: it applies a penalty or ignores the temperature")
    return _TIE + 2 * max(gaps, default=0)


def _gap(position: Position) -> float:
    """How far the server's choice is behind its own best token, in nats."""
    place = position.ids.index(position.chosen) if position.chosen in position.ids else -1
    return float(position.theirs[0] - position.theirs[place])


def _missed_stops(forced: Forced, codec: Codec, slack: float) -> Iterator[str]:
    for place, position in enumerate(forced.positions, 1):
        if position.chosen in codec.stop_ids:
            if place < len(forced.reply.tokens or ()):
                yield f"it goes on after the stop token {_named(codec, position.chosen)}"
        elif position.ids and position.ids[0] in codec.stop_ids and _gap(position) > slack:
            yield f"it passes over the stop token {_named(codec, position.ids[0])} where that is its best token"


def _stops_when_forced(replies: Continuations, codec: Codec, token: int) -> bool | None:
    """Whether the server stops when logit_bias makes it write `token`. None if it does not obey."""
    prompt = replies.as_prompt(prompts.CONTINUED_TEXTS[0])
    try:
        if replies.ask(prompt, 3).finish_reason != "length":
            return None
        reply = replies.ask(prompt, 3, logit_bias={str(token): 100})
    except Declined:
        return None
    if reply.finish_reason == "stop" and not reply.text.strip():
        return True
    written, pieces = [each.chosen for each in reply.tokens or ()], (b"", codec.lexicon.piece(token))
    obeyed = all(each.piece in pieces if each.id is None else each.id == token for each in written)
    return False if obeyed and len(written) > 1 else None


def _named(codec: Codec, token: int) -> str:
    return f'"{shown(codec.lexicon.added.get(token) or codec.decode([token]), 40)}" ({token})'
