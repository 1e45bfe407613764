"""Sweep the encoders' GGUFs against live llama.cpp: `python -m tests.oracle.sweep_encoder_ggufs [NAME...]`.

Each edited file is checked for the target `llama.cpp`, and its embedding or scores are held to llama.cpp's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import enginecheck
from fixtures import llamacpp
from tests import support
from tests.oracle import judge, sweep_gguf
from tests.oracle.judge import Answer, Outcome
from tests.runtimes.llamacpp.encoders import GGUFS, TEXT

_TOLERANCE = 2e-3  # llama.cpp looks GELU up in a float16 table


def _ours(path, ids):
    try:
        with enginecheck.load(path, "numpy", context=len(ids)) as engine, np.errstate(all="ignore"):
            return Answer((engine.embed([TEXT]) if engine.task == "embed" else engine.forward(input_ids=[ids]))[0])
    except enginecheck.Refused as refused:
        return Answer(reason=str(refused.refusals[0]))
    except Exception as error:
        return Answer(reason=judge.in_short(error), crashed=True)


def sweep(name, path):
    """A result for each mutant."""
    source = support.GgufFile(GGUFS[name])
    with enginecheck.load(GGUFS[name], "numpy") as engine:
        ids = engine.tokenizer.encode(TEXT)
    key = f"{source.metadata['general.architecture']}.pooling_type"
    for metadata, tensors in [({}, {}), *sweep_gguf.mutants(source)]:
        source.write(path, metadata=metadata, tensors=tensors)
        label, ours = judge.describe(metadata | tensors) or "unchanged", _ours(path, ids)
        edited = support.GgufFile(path)
        pooling = edited.metadata.get(key, 4 if "cls.output.weight" in edited.tensors else 0) or 1
        try:
            want = llamacpp.pooled(path, ids, pooling)
        except llamacpp.Failed as error:
            loads = enginecheck.check(path, "llama.cpp", ignore=["*"]).admitted
            why = str(error).splitlines()[0].split(": ", 1)[-1]
            yield judge.Result(label, Outcome.WRONG, why) if loads else judge.without_reference(label, ours, why)
            continue
        if np.isfinite(want).all():
            yield judge.compare(label, ours, want, None, _TOLERANCE)


def main():
    """The command line. It exits 1 on a false admit or a crash."""
    failed = []
    for name in sys.argv[1:] or GGUFS:
        with tempfile.TemporaryDirectory() as scratch:
            results = list(sweep(name, Path(scratch) / "model.gguf"))
        print(judge.table(name, results, (Outcome.CRASH, Outcome.WRONG, Outcome.LENIENT, Outcome.REFUSED)), flush=True)
        failed += judge.defects(results)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
