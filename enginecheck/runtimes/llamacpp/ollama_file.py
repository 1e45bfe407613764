"""What llama.cpp makes of a GGUF in Ollama's spelling, which it reads as it is stored."""

from dataclasses import replace

from enginecheck.examine import needs
from enginecheck.examine.examined import examine_checkpoint
from enginecheck.families.ollama.respelling import PACKED
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY
from enginecheck.refusals import Findings, Program
from enginecheck.runtimes.llamacpp.gguf_file import GgufRuntime

_FIX = "`enginecheck fix SOURCE -t TARGET -o OUT` writes the text model in llama.cpp's spelling."


class OllamaFileRuntime(GgufRuntime):
    """The file passes if llama.cpp traces the same program without the respelling."""

    def rules(self) -> Findings:
        """Those of any GGUF, and what the spelling costs."""
        found, ours = super().rules(), self.examined.checkpoint
        stored = ours.stored or ours
        if harm := self._harm(stored):
            signs = _signs(stored, ours)
            why = f"a GGUF in Ollama's own spelling, {harm}: {', '.join(list(signs.values())[:4])}"
            found.refuse(Program(why, code="program.ollama-spelling", key=next(iter(signs), None), advice=_FIX))
        for key in () if harm else (MODEL_KEY, PRE_KEY):
            if (theirs := (stored.config or {}).get(key)) != (wanted := (ours.config or {}).get(key)):
                found.warn("llamacpp.ollama-tokenizer", f"{key} is {theirs!r:.60}, where Ollama uses {wanted!r}", key)
        return found

    def _harm(self, stored: Checkpoint) -> str | None:
        theirs = examine_checkpoint(stored, replace(self.examined.options, ignore=())).traced
        own = {(each.code, each.key) for each in self.examined.findings.refusals}
        if any(
            each.code != needs.UNKNOWN_KEY and (each.code, each.key) not in own for each in theirs.findings.refusals
        ):
            return "which llama.cpp does not load"
        return None if str(theirs.graph) == str(self.examined.traced.graph) else "which llama.cpp misreads"


def _signs(stored: Checkpoint, ours: Checkpoint) -> dict[str, str]:
    """What the respelling changed, by key or tensor."""
    before, after, key = stored.config or {}, ours.config or {}, "general.architecture"
    if before[key] != after[key]:
        return {key: f"the architecture {before[key]} (llama.cpp's {after[key]})"}
    gone = [name for name in stored.tensors if name not in ours.tensors]
    signs = {name: name[:80] for name in [name for name in gone if not name.startswith(PACKED)][:1]}
    signs |= {name: f"a tower in the file ({name[:80]})" for name in [n for n in gone if n.startswith(PACKED)][:1]}
    signs |= {key: key for key in before if key not in after and ".vision." not in key}
    own = [key for key in after if key.startswith(f"{after['general.architecture']}.")]
    return signs | {key: f"no {key} of {after[key]}" for key in own if before.get(key) != after[key]}
