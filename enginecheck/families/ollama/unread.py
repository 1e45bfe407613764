"""The spellings that are not read, because no family has the model in GGUF."""

from enginecheck.loader import Checkpoint
from enginecheck.refusals import Findings, Program

# Ollama's name for an architecture, and llama.cpp's.
_ARCHITECTURES = {"deepseekocr": "deepseek2-ocr", "glmocr": "glm4", "nemotron_h_omni": "nemotron_h"}


def explain(checkpoint: Checkpoint, findings: Findings) -> None:
    """If such a spelling is why a GGUF is refused, report that in place of the refusals that follow from it."""
    architecture = str((checkpoint.config or {}).get("general.architecture"))
    if architecture in _ARCHITECTURES:
        key, what = "general.architecture", f"{architecture} (llama.cpp's {_ARCHITECTURES[architecture]})"
    elif architecture == "gemma3" and "dense.0.weight" in checkpoint.tensors:
        key, what = "dense.0.weight", "EmbeddingGemma (llama.cpp's gemma-embedding)"
    else:
        return
    why = f"a GGUF in Ollama's own spelling of {what}, which enginecheck does not read"
    advice = "Check the safetensors checkpoint that it was made from."
    findings.refusals[:] = [Program(why, code="program.ollama-spelling", key=key, advice=advice)]
