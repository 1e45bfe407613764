"""A runner, through which any engine can be probed. This one stands enginecheck's own engine in for yours.

    enginecheck probe MODEL --engine mine --runner "python examples/runner.py"

It is called as `runner.py CHECKPOINT INPUT OUTPUT`, once for each twin.
"""

import json
import sys
from pathlib import Path

import numpy as np

import enginecheck

WILL_NOT_LOAD = 3


def main(checkpoint: str, input_file: str, output_file: str) -> int:
    job = json.loads(Path(input_file).read_bytes())
    ids, prefix = job["ids"], job["prefix"]
    try:
        engine = enginecheck.load(checkpoint, context=len(ids))
    except enginecheck.Refused as refused:
        print(refused.refusals[0], file=sys.stderr)  # the report quotes the last line
        return WILL_NOT_LOAD
    with engine:
        logits = engine.logits(ids)  # a row for each id, from one pass
        session = engine.session()
        session.feed(ids[:prefix])
        decoded = [np.array(session.feed([token])) for token in ids[prefix:]]  # a row for each, through the cache
    facts = {"version": enginecheck.__version__, "device": "cpu", "precision": "float32"}
    np.savez(output_file, ids=ids, logits=logits, decoded=decoded, **facts)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
