"""What an Ollama manifest sets beside the weights, and which Ollama uses in place of the GGUF's own."""

from enginecheck.compare.tokenizers import first_difference
from enginecheck.loader import Checkpoint
from enginecheck.refusals.comparison import Difference

_REST = "the rest of Ollama's manifest (other parameters, messages, a projector)"


def compare_modelfiles(a: Checkpoint, b: Checkpoint) -> tuple[list[Difference], list[str]]:
    """The differences, and what was not checked. A Go template and stop strings have no equivalent outside Ollama."""
    first, second = a.modelfile, b.modelfile
    if not (first and second):
        if not (only := first or second):
            return [], []
        own = {"template": only.template(), "system message": only.system(), "stop strings": only.stops()}
        named = ", ".join(what for what, value in own.items() if value)
        return [], [*[f"the {named} in Ollama's manifest (only one side has a manifest)"] * bool(named), _REST]
    differences = []
    texts = (
        ("template", "TEMPLATE", first.template(), second.template()),
        ("system message", "SYSTEM", first.system(), second.system()),
    )
    for what, key, ours, theirs in texts:
        if (ours or "") != (theirs or ""):
            words = (
                first_difference(ours, theirs)
                if ours and theirs
                else ["present" if each else "none" for each in (ours, theirs)]
            )
            differences.append(Difference("diff.chat-template", f"Ollama's {what}", words[0], words[1], keys=(key,)))
    stops = sorted(set(first.stops())), sorted(set(second.stops()))
    if stops[0] != stops[1]:
        words = [str(each)[:200] for each in stops]
        differences.append(
            Difference("diff.stop-tokens", "Ollama's stop strings", words[0], words[1], keys=("PARAMETER stop",))
        )
    return differences, [_REST]
