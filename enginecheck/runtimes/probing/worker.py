"""The program that the engine's own Python runs: `python worker.py SCRIPT OPTIONS`. It imports no enginecheck.

SCRIPT defines these functions:

    start(options) -> facts             import or start the engine. An exception means that it is absent or broken
    load(checkpoint, length) -> model   `length` is the context to load it for
    run(model, ids, prefix) -> result   `logits` for the last so many ids, and `decoded` for ids[prefix:], fed singly
    unload(model)                       optional
    encode(checkpoint, task, ids, second) -> result
                                        for the runner's `tasks`: an encoder's output as `logits`. ids[second:] are the
                                        second text of a pair

`facts` are `version`, `device` and `precision`, and a result may replace them. An exception in `load` or `run` means
that the engine will not run this checkpoint, unless it is one of CRASHES.

Each line of the input is one job. The answer is a file, since engines print what they like.
"""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
import traceback
from typing import Any

CRASHES = (ChildProcessError, ConnectionError, MemoryError, TimeoutError)


def answer(script: dict[str, Any], facts: dict[str, str], job: dict[str, Any]) -> dict[str, str]:
    """Run one checkpoint, and write its logits in the format of `verify --logits`."""
    import numpy as np

    if "checkpoint" not in job:
        return {**facts, **(script[job["call"]](**job["arguments"]) if "call" in job else {})}
    stage = "load"
    try:
        if job.get("task"):
            result = script["encode"](job["checkpoint"], job["task"], job["ids"], job["prefix"])
        else:
            model = script["load"](job["checkpoint"], job["length"])
            stage = "run"
            try:
                result = script["run"](model, job["ids"], job["prefix"])
            finally:
                script.get("unload", id)(model)
    except CRASHES as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        os._exit(1)  # what an engine prints as it shuts down would hide that line
    except (Exception, SystemExit) as error:  # some engines exit where they should raise
        traceback.print_exc()
        said = str(error) if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
        return {**facts, "stage": stage, "error": said.removeprefix("RuntimeError: ")}
    arrays: dict[str, Any] = {key: np.asarray(result.pop(key), "f4") for key in ("logits", "decoded") if key in result}
    np.savez(job["logits"], ids=job["ids"], **arrays)
    return {**facts, **result}


def main(path: str, options: str) -> None:
    """Serve jobs until the input ends."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    jobs = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # an engine that asks a question must not be handed a job
    script = runpy.run_path(path)
    try:
        facts = script["start"](json.loads(options))
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable}: {error}")
    for line in jobs:
        job = json.loads(line)
        with open(job["answer"] + ".part", "w") as file:
            json.dump(answer(script, facts, job), file, default=str)
        os.replace(file.name, job["answer"])
    os.killpg(os.getpid(), signal.SIGKILL)  # enginecheck is gone, and cannot end the engine's own processes


if __name__ == "__main__":
    main(*sys.argv[1:])
