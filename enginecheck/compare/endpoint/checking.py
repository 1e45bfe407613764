"""The four checks of a server, as one Verification."""

from collections.abc import Callable, Collection
from dataclasses import replace

from enginecheck.compare.endpoint import prompts
from enginecheck.compare.endpoint.continuations import REPLY_TOKENS, Continuations
from enginecheck.compare.endpoint.counts import check_template, check_tokenizer, why_no_raw_text
from enginecheck.compare.endpoint.logprobs import LOGPROBS, check_logprobs
from enginecheck.compare.endpoint.server import Server
from enginecheck.compare.endpoint.stopping import check_stopping
from enginecheck.engine.engine import Engine
from enginecheck.loader import Progress
from enginecheck.lowering import Plan
from enginecheck.refusals import Findings
from enginecheck.refusals.verification import Verification
from enginecheck.refusals.words import listed
from enginecheck.text.codec import Codec


def verify_server(
    server: Server,
    source: str,
    plan: Plan,
    engine: Engine,
    four_bit_engine: Callable[[], Engine],
    codec_as_written: Callable[[], Codec],
    *,
    text: str | None,
    max_kl: float | None,
    waived: Collection[str],
    progress: Progress | None,
) -> Verification:
    """`engine` computes the checkpoint `source`. A check in `waived`, but that of logprobs, may stay unseen."""
    codec, findings = engine.tokenizer, Findings()
    if no_raw := why_no_raw_text(server, codec):
        findings.note("endpoint.chat-only", f"{no_raw}, so texts were sent as chat messages")
    checks = [check_tokenizer(server, codec, engine.context, not no_raw)]
    if checks[0].status == "failed":
        # transformers 5 replaces the pre-tokenizer of some files, such as SmolLM2's. Other engines keep it.
        written = codec_as_written()
        if (again := check_tokenizer(server, written, engine.context, not no_raw)).status == "passed":
            what = "the server follows tokenizer.json as it is written, and transformers 5 does not"
            findings.note("endpoint.tokenizer-file", f"{what} ({checks[0].message})")
            engine.tokenizer = codec = written
            checks = [again]
    if codec.chat_template or codec.lexicon.template_fault:
        checks.append(check_template(server, codec, engine.context))

    replies = Continuations(server, engine, not no_raw)
    replies.run(text, _lengths(plan, engine.context), progress)
    if replies.after_sampling:
        what = "the server gives logprobs after sampling, so it was asked at temperature 1"
        findings.note("endpoint.after-sampling", f"{what}, and only the listed tokens' ratios were compared")
    obstacle = next(iter(replies.obstacles.values()), None)
    logprobs = check_logprobs(replies.forced, obstacle, replies.after_sampling, max_kl, four_bit_engine)
    stopping, unreached = check_stopping(replies, codec, findings)
    checks += [logprobs.check, stopping]

    unchecked = []
    if logprobs.by_prompt:
        unchecked += [f"logprobs on {kind}, in whole or part: {why}" for kind, why in replies.obstacles.items()]
        longest = max(len(each.prompt) + len(each.positions) for each in replies.forced if each.positions)
        beyond = [f"{length:,}" for length in prompts.thresholds(plan) if length >= longest]
        changes = f", though a window or the rope changes at {' and '.join(beyond)}" if beyond else ""
        unchecked.append(f"positions past {longest:,}{changes}")
    if logprobs.check.status == "passed" and logprobs.by_prompt[0].kl_at_4_bits is not None:
        unchecked.append("a fine-tune or a fault that changes less than 4-bit rounding does")
    if unreached:
        unchecked.append(f"stopping at {listed(unreached)}, which the server never wrote")
    return Verification(
        source,
        server.name,
        source,
        sum(each.positions for each in logprobs.by_prompt),
        *logprobs.figures,
        logprobs.max_kl,
        notes=tuple(dict.fromkeys(findings.notes)),
        model=server.shown(server.model),
        checks=tuple(
            replace(each, status="waived") if each.status == "unseen" and LOGPROBS != each.code in waived else each
            for each in checks
        ),
        by_prompt=logprobs.by_prompt,
        unchecked=tuple(unchecked),
    )


def _lengths(plan: Plan, context: int) -> list[int]:
    """For the long prompt: 1.5 times the largest window in reach, then shorter ones for a smaller context."""
    wanted = [length * 3 // 2 for length in prompts.thresholds(plan) if length * 3 // 2 <= prompts.LONGEST]
    lengths = {min(length, context - REPLY_TOKENS - 2) for length in (*wanted, prompts.USUAL_LONG, 400, 180)}
    return sorted((length for length in lengths if length >= 100), reverse=True)
