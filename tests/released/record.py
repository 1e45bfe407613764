"""Records a release: `python -m tests.released.record COMMIT`, with that commit's enginecheck installed.

The folder that it writes is never changed again.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import enginecheck
from enginecheck.examine.headers import examine
from enginecheck.program.gradients import without_rule
from tests.released import interface
from tests.released.interface import CHAT, FIXTURES, GEMMA, LLAMA, run

GRANITE = FIXTURES / "models" / "granite"
DISTILL = {"quantize": "Q4_0", "steps": 3}
TEXT = "".join(f"Row {n}: the {n * 7 % 13} quick foxes jump over {n * n % 31} lazy dogs.\n" for n in range(30))
SETTINGS = """\
[tool.enginecheck]
target = ["builtin", "smallest.toml"]
format = "json"
context = 64
config-only = false
deep = true
memory = "24GiB"
strict = true
ignore = ["file.stale-index"]
jobs = 2
"""


def record_interface(folder):
    with tempfile.TemporaryDirectory() as scratch:
        found = {
            "names": interface.names(),
            "results": interface.results(Path(scratch)),
            "flags": interface.flags(),
            "codes": interface.codes(),
            "json": interface.documents(Path(scratch)),
        }
    (folder / "interface.json").write_text(json.dumps(found, indent=1) + "\n")


def listing(graph):
    """A distillation resumes only if its model's graph is listed as it was."""
    return hashlib.sha256(str(graph).encode()).hexdigest()[:16]


def record_listings(folder):
    graphs = {path.parent.name: examine(path).plan.graph for path in sorted(FIXTURES.glob("models/*/model.gguf"))}
    listings = {name: listing(graph) for name, graph in graphs.items() if not without_rule(graph)}
    (folder / "listings.json").write_text(json.dumps(listings, indent=1) + "\n")


def record_stored(folder):
    for name in ("builtin", "minimal", "llama.cpp"):
        (folder / f"shown-{name}.toml").write_text(run("targets", "show", name)[1])
    shipped = Path(enginecheck.__file__).parent / "lowering" / "targets" / "llama.cpp.toml"
    (folder / "copied-llama.cpp.toml").write_bytes(shipped.read_bytes())
    run("targets", "new", "--from", LLAMA, GEMMA, "--limits", "--output", folder / "smallest.toml")
    (folder / "settings.toml").write_text(SETTINGS)

    sources = [path.relative_to(FIXTURES.parent) for path in (LLAMA, GEMMA)]
    for name, line in {"report": sources[1:], "reports": [*sources, "absent", "-t", "builtin"]}.items():
        (folder / f"{name}.json").write_text(run("check", *line, "--isolated", "-t", "minimal", "--format", "json")[1])

    enginecheck.fix(GRANITE, folder / "fixed", "minimal")
    enginecheck.fix(CHAT / "model.gguf", folder / "fixed.gguf", quantize="Q8_0")

    def interrupt(what, done, total):
        if what == "Writing":
            raise KeyboardInterrupt

    (folder / "text.txt").write_text(TEXT)
    with suppress(KeyboardInterrupt):
        enginecheck.fix(
            CHAT / "model.gguf", folder / "small.gguf", distill=folder / "text.txt", progress=interrupt, **DISTILL
        )


if __name__ == "__main__":
    release = Path(__file__).parent / sys.argv[1]
    release.mkdir()
    record_interface(release)
    record_stored(release)
    record_listings(release)
