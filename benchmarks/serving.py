"""Concurrent requests and the prefix cache, as Markdown: python -m benchmarks.serving MODEL-Q4_0.gguf [--threads N]

docs/dev/benchmarks.md says how to make the file.
"""

import argparse
from pydoc_data.topics import topics

from benchmarks import measure as work
from benchmarks.measure import measure
from benchmarks.sides import OURS, PEERS

SIZES = {"sessions": 8, "prompt": 8, "tokens": 96}
CLIENTS = {
    "`complete`": ("complete", {}),
    "`stream`": ("stream", {}),
    "`stream`, sampled": ("stream", {"temperature": 0.7, "top_p": 0.9}),
}
SERVED = "`enginecheck serve`, streaming"
FIRST_TURN = 2000


def table(*rows: tuple[object, ...]) -> None:
    print()
    for number, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if not number:
            print("|---" * len(row) + "|")


def concurrent(path: str, threads: int, rounds: int) -> None:
    runs = {side: (work.batch, {"side": side}) for side in (OURS, *PEERS)}
    runs |= {name: (work.clients, {"call": call, "settings": settings}) for name, (call, settings) in CLIENTS.items()}
    runs[SERVED] = work.served, {}
    best = dict.fromkeys(runs, 0.0)
    for _ in range(rounds):
        for name, (task, options) in runs.items():
            best[name] = max(best[name], measure(task, threads, path=path, **SIZES, **options)["speed"])
    ours, theirs = best[OURS], max(best[side] for side in PEERS)
    rows = [(name, best[name]) for name in (*CLIENTS, SERVED)]
    rows += [("`feed_many`", ours), ("llama.cpp's batch", theirs)]
    table(
        ("Eight replies at once", "Tokens/s", "Of `feed_many`", "Ratio to llama.cpp"),
        *((name, f"{speed:.1f}", f"{speed / ours:.0%}", f"{speed / theirs:.2f}") for name, speed in rows),
    )


def second_turn(path: str, threads: int, rounds: int) -> None:
    text = " ".join(topics["specialnames"].split())  # prose that comes with Python
    runs = [measure(work.turns, threads, path=path, text=text, tokens=FIRST_TURN) for _ in range(rounds)]
    first, second = (min(run[turn] for run in runs) for turn in ("first", "second"))
    table(
        ("Turn", "Prompt, tokens", "Cached", "Seconds to the first token", "Times sooner"),
        ("first", runs[0]["first prompt"], 0, f"{first:.3f}", ""),
        ("second", runs[0]["second prompt"], runs[0]["cached"], f"{second:.3f}", f"{first / second:.0f}"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for each in (concurrent, second_turn):
        each(given.file, given.threads, given.rounds)


if __name__ == "__main__":
    main()
