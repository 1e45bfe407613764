"""`measure`: run every family in an installed engine, and describe the engine as a target."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from enginecheck.checks.probing import python_of
from enginecheck.examine.options import Source
from enginecheck.families.registry import ARCHITECTURES
from enginecheck.loader import Progress
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.family_tables import FamilyTable, FamilyTables, Measured, checked_entries
from enginecheck.lowering.strict_toml import require_known
from enginecheck.program.task import GENERATE
from enginecheck.runtimes.measured.encoders import table_name
from enginecheck.runtimes.measuring.conversions import measure_architecture
from enginecheck.runtimes.measuring.encoders import encoder_seeds, encoder_tasks, measure_encoder
from enginecheck.runtimes.measuring.families import measure_family, seeds
from enginecheck.runtimes.measuring.formats import measure_formats
from enginecheck.runtimes.measuring.runs import MeasuredEngine, watching
from enginecheck.runtimes.probing.process import EngineProcess, scratch_folder
from enginecheck.runtimes.probing.runner import Runner, runner_for
from enginecheck.version import __version__

ENGINES = ("mlx", "ollama", "transformers", "vllm")
_QUICK = ("mlx", "transformers")  # they load a tiny checkpoint in a tenth of a second
# The most used come first. What they show of an engine's habits also saves runs in the others.
_FIRST = (
    *(
        "llama",
        "qwen2",
        "qwen3",
        "mistral",
        "qwen3_moe",
        "mixtral",
        "gemma3_text",
        "gemma2",
        "gemma",
        "phi3",
        "gpt_oss",
    ),
    *(
        "deepseek_v3",
        "granite",
        "olmo2",
        "cohere",
        "starcoder2",
        "qwen3_5",
        "qwen3_5_moe",
        "gemma3",
        "gemma4",
        "llama4",
    ),
)


def measure(
    engine: str,
    name: str,
    python: Source | None = None,
    families: Collection[str] = (),
    journal: Source | None = None,
    timeout: float = 300,
    progress: Progress | None = None,
    earlier: Target | None = None,
) -> Target:
    """The target `name` for the `engine` that `python` has, from all families or from those named.

    Each finished family is added to the file `journal`, and those that it has already are not measured again.
    Nor are the tables of an `earlier` target, which must be from the same version of the engine.
    Raises EngineError if the engine is absent or crashes, and ValueError for a bad argument or journal.
    """
    require_known([engine], ENGINES, "engine")
    require_known(families, [*seeds(), *encoder_seeds(), *ARCHITECTURES], "family")
    runner, options = watching(runner_for(engine))
    with scratch_folder() as scratch, EngineProcess(runner, scratch, python_of(python), timeout, options) as process:
        facts = process.ask()
        measured = Measured(engine, runner.name, facts["version"], facts["device"])
        old = earlier.measured if earlier else None
        if earlier and (not old or (str(old), old.device) != (str(measured), measured.device)):
            raise ValueError(f"cannot add to {earlier.name}: it was not measured on {measured} ({measured.device})")
        kept = dict(earlier.families) if earlier else {}
        done = _Journal(journal, f"enginecheck {__version__} on {measured}")
        found = _work(MeasuredEngine(process, scratch, engine in _QUICK), runner, families, done)
        work = {part: run for part, run in found if part not in kept and not (old and part.startswith("formats."))}
        for count, (part, run) in enumerate(work.items()):
            if progress:
                progress(f"Measuring {measured}", count, len(work))
            if part not in done.parts:
                done.add(part, run())
    tables = {part: _table(done.parts[part]) for part in work if not part.startswith("formats.")}
    formats = [tuple(done.parts.get(f"formats.{each}", ())) for each in ("safetensors", "gguf")]
    asking = [table.asks for part, table in tables.items() if table.asks and ":" not in part]
    asked = Counter(key for each in asking for key in each)
    # Taking a key for asked can only refuse more, and one list is shorter than many.
    common = set(old.asks) if old else {key for key, count in asked.items() if 2 * count > len(asking)}
    tables = kept | {part: replace(each, asks=tuple(sorted(set(each.asks) - common))) for part, each in tables.items()}
    tasks = frozenset(part.partition(":")[2] for part in tables if ":" in part) | {GENERATE.name}
    if earlier:
        return replace(earlier, name=name, tasks=earlier.tasks | tasks, families=FamilyTables(tables))
    return replace(
        load_target("builtin"),
        name=name,
        description=f"{measured}, as measured by `enginecheck targets measure`.",
        runtime=engine,
        tasks=tasks,
        families=FamilyTables(tables),
        measured=replace(measured, formats=formats[0], gguf_formats=formats[1], asks=tuple(sorted(common))),
    )


class _Journal:
    """The finished parts, also in a file of JSON lines. Its first line says what they were measured with."""

    def __init__(self, path: Source | None, title: str) -> None:
        self.parts: dict[str, Any] = {}
        self._path = None if path is None else Path(path)
        if self._path and self._path.exists():
            first, *lines = self._path.read_text(encoding="utf-8", errors="replace").split("\n")
            if first != json.dumps(title):
                raise ValueError(f"{self._path} is not from {title}: move it away to start again")
            try:
                self.parts = dict(map(json.loads, lines[:-1]))
            except (ValueError, TypeError):
                raise ValueError(f"{self._path} is damaged: move it away to start again") from None
            if lines[-1:] != [""]:  # it was cut off in the middle of a line
                os.truncate(self._path, self._path.stat().st_size - len("".join(lines[-1:])))
        else:
            self._append(title)

    def add(self, part: str, result: object) -> None:
        self.parts[part] = json.loads(json.dumps(result))
        self._append([part, result])

    def _append(self, entry: object) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")

    def is_suspect(self, group: str, name: str) -> bool:
        """Whether the engine got this setting wrong in a third or more of the families that had it."""
        wrong = right = 0
        for part, table in self.parts.items():
            if part.startswith(group):
                odd = [key for how in ("ignores", "fixed", "follows", "fails") for key in table.get(how, ())]
                wrong += _last(name) in map(_last, (*odd, *(f"{key}=absent" for key in table.get("defaults", ()))))
                right += _last(name) in map(_last, (*table.get("reads", ()), *table.get("accepts", ())))
        return wrong > 0 and 2 * wrong >= right


def _last(name: str) -> str:
    """A setting's name without the text model's type."""
    return name.partition("_text.")[2] or name


def _work(
    engine: MeasuredEngine, runner: Runner, only: Collection[str], done: _Journal
) -> Iterator[tuple[str, Callable[[], object]]]:
    def table(
        run: Callable[[MeasuredEngine, str, Callable[[str], bool]], FamilyTable], group: str, name: str
    ) -> object:
        found = asdict(run(engine, name, partial(done.is_suspect, group)))
        return {key: value for key, value in found.items() if value}

    groups: dict[str, tuple[str, Collection[str], Callable[..., Any]]] = {
        "safetensors": ("families", seeds(), measure_family),
        "gguf": ("gguf", ARCHITECTURES, measure_architecture),
    }
    for container in runner.containers:
        group, names, run = groups[container]
        yield f"formats.{container}", partial(measure_formats, engine, container)
        for name in dict.fromkeys((*(each for each in _FIRST if each in names), *names)):
            if not only or name in only:
                yield f"{group}.{name}", partial(table, run, group, name)
    for family in (each for each in encoder_seeds() if not only or each in only):
        for name in (table_name(family, task) for task in encoder_tasks(family) if task in runner.tasks):
            yield f"families.{name}", partial(table, measure_encoder, "families", name)


def _table(entries: Mapping[str, Any]) -> FamilyTable:
    return FamilyTable(**checked_entries(entries, FamilyTable(), "the journal"))
