"""Describes what a program can rely on: names, signatures, flags, codes and the keys of JSON."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path

import enginecheck
from enginecheck.cli import invoke
from enginecheck.refusals.catalogue import catalogue

FIXTURES = Path(__file__).parents[2] / "fixtures"
LLAMA, GEMMA, CHAT = (FIXTURES / "models" / name for name in ("llama", "gemma2", "llama-chat"))
COMMANDS = (
    *("check", "run", "fix", "inspect", "diff", "verify", "explain"),
    *("targets", "targets list", "targets show", "targets new"),
)
_PROTOCOL = re.compile(
    r"__(enter|exit|iter|len|call|neg|r?(add|sub|mul|truediv|matmul)|dlpack(_device)?|(cuda_)?array_interface)__"
)


def run(*arguments):
    """A command's exit code and standard output."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(out):
        code = invoke(list(map(str, arguments)))
    out.flush()
    return code, out.buffer.getvalue().decode()


def parameters(function):
    """Each parameter as "name kind" or "name kind default"."""
    found = []
    for each in inspect.signature(function).parameters.values():
        default = [] if each.default is each.empty else [re.sub(r" at 0x\w+", "", repr(each.default))]
        found.append(" ".join([each.name, each.kind.name.lower(), *default]))
    return found


def members(value):
    """The public attributes of a class or an object, with the parameters of those that are methods."""
    kind = value if isinstance(value, type) else type(value)
    ours = [each for each in kind.__mro__ if each.__module__.startswith("enginecheck")]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    names |= set() if value is kind else set(getattr(value, "__dict__", ()))
    return {
        name: parameters(getattr(kind, name)) if callable(getattr(kind, name, None)) else None
        for name in sorted(names)
        if not name.startswith("_") or _PROTOCOL.fullmatch(name)
    }


def names():
    """Everything that `enginecheck` exports."""
    found = {}
    for name in enginecheck.__all__:
        value = getattr(enginecheck, name)
        if not isinstance(value, type):
            found[name] = {"parameters": parameters(value)}
            continue
        public = [each.__name__ for each in value.__mro__[1:-1] if each.__name__ in enginecheck.__all__]
        builtin = [each.__name__ for each in value.__mro__[1:-1] if each.__module__ == "builtins"]
        found[name] = {"bases": public + builtin, "members": members(value)}
        if inspect.isfunction(value.__init__) or issubclass(value, tuple):
            found[name]["parameters"] = parameters(value)
        if dataclasses.is_dataclass(value):
            found[name]["match"] = list(value.__match_args__)
    return found


def results(scratch):
    """The objects that the exported functions give, whose classes need not be exported."""
    report = enginecheck.check(LLAMA)
    fixed = enginecheck.fix(CHAT / "model.gguf", scratch / "small.gguf", quantize="Q8_0")
    found = {
        "report.model": members(report.model),
        "report.memory": members(report.memory),
        "diff.tensors[0]": members(enginecheck.diff(LLAMA, LLAMA / "model.gguf", deep=True).tensors[0]),
        "verify.units[0]": members(enginecheck.verify(CHAT, backend="numpy", tokens=8).units[0]),
        "fix.rewrites[0]": members(fixed.rewrites[0]),
        "fix.measured": members(fixed.measured),
    }
    with enginecheck.load(CHAT, backend="numpy") as engine:
        found |= {"decoder": members(engine), "decoder.tokenizer": members(engine.tokenizer)}
        found["decoder.session()"] = members(engine.session())
    with enginecheck.load(FIXTURES / "vision" / "vit", backend="numpy") as engine:
        found |= {"vision": members(engine), "vision.blocks[0]": members(engine.blocks[0])}
    return found


def flags():
    """For each command, whether each flag that its help lists takes a value."""
    found = {}
    for command in COMMANDS:
        text = run(*command.split(), "--help")[1]
        rows = re.findall(r"(?m)^  (-\S+(?: \S+)*)", text)
        found[command] = {
            flag: bool(re.search(r" [A-Z\[]", row)) for row in rows for flag in re.findall(r"(?<!\S)--?[\w-]+", row)
        }
    return found


def key_types(value, path=""):
    """Every path of keys in a JSON document, with the type that it holds."""
    if isinstance(value, Mapping):
        yield f"{path}: object"
        for key, each in value.items():
            yield from key_types(each, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}: array"
        for each in value:
            yield from key_types(each, f"{path}[]")
    elif value is None:
        yield path
    else:
        yield path
        yield f"{path}: {'boolean' if isinstance(value, bool) else 'string' if isinstance(value, str) else 'number'}"


def documents(scratch):
    """The exit code and the keys of each kind of JSON that a command prints."""
    (scratch / "text.txt").write_text("The quick brown fox jumps over the lazy dog, 12 times. " * 40)
    distill = ("--quantize", "Q4_0", "--distill", scratch / "text.txt", "--steps", 1)
    other = ("--config", LLAMA / "config.json")
    lines = {
        "admitted": ("check", LLAMA, "--isolated", "--memory", "1GiB"),
        "refused": ("check", GEMMA, "--isolated", "--target", "minimal", "--memory", "1MiB"),
        "faulty": ("check", FIXTURES / "models" / "qwen3_moe", "--isolated", *other, "--ignore", "*.q_norm.*"),
        "warned": ("check", LLAMA, "--isolated", "--context", 1 << 20, "--strict"),
        "unreadable": ("check", scratch / "absent", "--isolated"),
        "several": ("check", LLAMA, GEMMA, "--isolated", "--target", "builtin", "--target", "minimal"),
        "inspect": ("inspect", GEMMA, "--isolated"),
        "diff same": ("diff", LLAMA, LLAMA / "model.gguf", "--deep"),
        "diff different": ("diff", LLAMA, GEMMA),
        "diff unreadable": ("diff", LLAMA, scratch / "absent"),
        "verify": ("verify", CHAT, "--backend", "numpy", "--tokens", 8),
        "verify unreadable": ("verify", scratch / "absent"),
        "fix": ("fix", CHAT / "model.gguf", "--isolated", "--output", scratch / "fixed.gguf", *distill),
        "fix refused": ("fix", GEMMA, "--isolated", "--target", "minimal", "--dry-run"),
    }
    found = {}
    for name, line in lines.items():
        code, out = run(*line, "--format", "json")
        found[name] = {"exit": code, "keys": sorted(set(key_types(json.loads(out))))}
    return found


def codes():
    """Each code's kind."""
    return {code: entry.kind for code, entry in catalogue().items()}
