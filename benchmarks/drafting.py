"""Prompt-lookup drafting against plain decoding, as Markdown: python -m benchmarks.drafting MODEL... [--threads N]

A model must follow instructions, as HuggingFaceTB/SmolLM2-360M-Instruct and its GGUFs do. The two sides take turns in
one process, and must give the same tokens. The time runs from a reply's first token to its last.
"""

import argparse
import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import enginecheck
from benchmarks.measure import clock, processor, spread
from benchmarks.serving import table

PASSAGE = " ".join(" ".join(topics["objects"].split()).split()[:170])  # prose and code that come with Python
CODE = inspect.getsource(textwrap.indent)
TASKS = {
    "copy a passage": (f"Repeat this text word for word:\n\n{PASSAGE}", {}),
    "edit code": (f"Rename `prefix` to `margin` in this function, and give the whole function:\n\n{CODE}", {}),
    "sum up a passage": (f"{PASSAGE}\n\nExplain that to a child, in your own words.", {}),
    "prose": ("Write a short story about a lighthouse keeper.", {}),
    "prose, sampled": ("Why did the Roman Empire fall?", {"temperature": 0.7, "top_p": 0.9, "seed": 1}),
}


def counted_rows(engine: enginecheck.Engine) -> list[int]:
    """A list that gets the rows of each step that continues a reply."""
    backend, rows = engine._model.backend, []
    step = backend.step

    def counting(segments, keep):
        step(segments, keep)
        if segments[0].start >= engine._scheduler._requests[0].reply.prompt_tokens:
            rows.append(segments[0].count)

    backend.step = counting
    return rows


def reply(engine: enginecheck.Engine, prompt: str, **settings: object) -> tuple[tuple[int, ...], float]:
    """The ids, and the tokens a second after the first."""
    with engine.stream(prompt, **settings) as stream:
        next(stream)
        began = clock()
        ids = stream.result().ids
        return ids, (len(ids) - 1) / (clock() - began)


def compare(engine: enginecheck.Engine, tokens: int, rounds: int) -> None:
    results, rows = [], counted_rows(engine)
    for name, (prompt, settings) in TASKS.items():
        speeds, replies, steps = {False: [], True: []}, set(), []
        for turn in range(rounds):
            for draft in (False, True) if turn % 2 else (True, False):
                rows.clear()
                ids, speed = reply(engine, prompt, max_tokens=tokens, draft=draft, **settings)
                replies.add(ids)
                speeds[draft].append(speed)
                steps += [(len(rows), sum(rows))] * draft
        if len(replies) > 1:
            raise SystemExit(f"{name}: the replies differ")
        ratios = [drafted / plain for plain, drafted in zip(*speeds.values(), strict=True)]
        figures = *(spread(each, 1) for each in speeds.values()), spread(ratios, 2)
        results.append((name, len(ids), *sorted(steps)[rounds // 2], *figures))
    table(("Task", "Tokens", "Steps", "Rows", "Plain, tokens/s", "Drafting, tokens/s", "Ratio"), *results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=192)
    given = parser.parse_args()
    for model in given.models:
        with enginecheck.load(model, "native", given.threads, context=2048) as engine:
            print(f"\n{Path(model).name} on {processor()} ({engine.detail}): median (range) of {given.rounds} rounds")
            compare(engine, given.tokens, given.rounds)


if __name__ == "__main__":
    main()
