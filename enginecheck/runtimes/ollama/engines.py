"""Which of Ollama 0.24's two engines runs a GGUF, as read in its source: its own in Go, or its copy of llama.cpp."""

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import PRE_KEY

GO_SPLITS: dict[str, str | None] = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"), "qwen2"),
    **dict.fromkeys(("qwen25vl", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("gptoss", "gpt-oss", "llama4"), "gpt-4o"),
    **dict.fromkeys(("olmo3", "lfm2", "glm4moelite"), "llama3"),
    **dict.fromkeys(("gemma3", "gemma4", "deepseek2"), None),
    "mistral3": "tekken",
}
"""The architectures of the Go engine. For most it has one way to cut text, whatever `tokenizer.ggml.pre` says."""

ALSO_IN_LLAMA_CPP = ("deepseek2", "gemma3", "gpt-oss", "lfm2", "llama4", "mistral3", "qwen3", "qwen3moe", "qwen3next")

_PRE_TOKENIZERS = (
    "a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell command-r dbrx deepseek-coder"
    " deepseek-llm deepseek-r1-qwen deepseek-v3 default exaone exaone4 falcon falcon-h1 falcon3 gigachat glm4 gpt-2"
    " gpt-4o gpt3-finnish granite-docling grok-2 hunyuan hunyuan-dense jais jina-de jina-es jina-v1-en jina-v2-code"
    " jina-v2-de jina-v2-es kimi-k2 kormo lfm2 llada-moe llama-bpe llama-v3 llama3 llama4 megrez mellum midm-2.0"
    " minerva-7b minimax-m2 mpt olmo phi-2 pixtral poro-chat qwen2 refact roberta-bpe seed-coder smaug-bpe smollm"
    " stablelm2 starcoder superbpe tekken trillion viking"
)
LLAMA_CPP_PRE_TOKENIZERS = frozenset(_PRE_TOKENIZERS.split())
"""Its llama.cpp takes any other name for "default"."""


def architecture_of(checkpoint: Checkpoint) -> str:
    """The name that the file has, by which Ollama picks the engine."""
    return str(((checkpoint.stored or checkpoint).config or {}).get("general.architecture"))


def runs_in_go(checkpoint: Checkpoint) -> bool:
    """Whether it is a GGUF for the Go engine."""
    if checkpoint.container != "gguf" or (architecture := architecture_of(checkpoint)) not in GO_SPLITS:
        return False
    return architecture != "deepseek2" or (checkpoint.config or {}).get(PRE_KEY) == "deepseek-v3"
