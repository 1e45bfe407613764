"""What can be told of a checkpoint's tokenizer without parsing it."""

import codecs
from collections.abc import Mapping
from typing import Any, NamedTuple

from enginecheck.loader.checkpoint import Checkpoint, Files
from enginecheck.loader.jsontext import parse_object
from enginecheck.refusals import CheckpointError, Notice

MODEL_KEY = "tokenizer.ggml.model"
PRE_KEY = "tokenizer.ggml.pre"
TOKENS_KEY = "tokenizer.ggml.tokens"
STOP_KEYS = tuple(f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
TEMPLATE_KEY = "tokenizer.chat_template"

SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
_LONE_FILES = ("tokenizer.model", "vocab.txt", "sentencepiece.bpe.model", "spiece.model", "spm.model")
TEKKEN = "tekken.json"
RANK_FILES = (TEKKEN, "tiktoken.model")
MARIAN = ("source.spm", "vocab.json")
NAMED = "model_specific_special_tokens"


class PreTokenizer(NamedTuple):
    """What a value of `tokenizer.ggml.pre` stands for."""

    split: str  # the patterns that cut text into words
    whole_words: bool = False  # a word that is a token skips the merges
    add_bos: bool = False  # unless the metadata says otherwise
    raw: bool = False  # merges work on characters, with ▁ for a space, instead of on bytes


_NAMES = {
    PreTokenizer("default"): "default",
    PreTokenizer("gpt2"): "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum modern-bert mpt"
    " jina-v1-en jina-v2-code roberta-bpe olmo jais trillion granite-docling exaone4",
    PreTokenizer("starcoder"): "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2",
    PreTokenizer("llama3", True, True): "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
    PreTokenizer("llama3", True): "glm4 glm5",
    PreTokenizer("llama3"): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer("qwen2"): "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2"
    " bailingmoe bailingmoe2 llada-moe",
    PreTokenizer("deepseek-v3"): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
    PreTokenizer("bloom"): "bloom poro-chat gpt3-finnish",
    PreTokenizer("tekken", True, True): "tekken pixtral",
    PreTokenizer("tekken-num3", True, True): "tekken-num3",
    PreTokenizer("gpt-4o"): "gpt-4o llama4 kanana2 talkie minimax-m2",
    PreTokenizer("gpt-4o", True): "inkling2 granite-embed-multi-97m",
    PreTokenizer("aya"): "tiny_aya cohere2moe",
    PreTokenizer("youtu", True): "youtu",
    PreTokenizer("minicpm5", True): "minicpm5",
    PreTokenizer("gemma4", raw=True): "gemma4 granite-embed-multi-311m",
    PreTokenizer("lines", raw=True): "sarvam-moe domyn-small",
}
_OWN_SPLIT = (
    "afmoe deepseek-coder deepseek-llm exaone-moe falcon jais-2 k2-horizon kimi-k2 laguna qwen35 seed-coder spark2_5"
    " ufakzeka viking"
)
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
PRE_TOKENIZERS |= {name: PreTokenizer(name) for name in _OWN_SPLIT.split()}

ABSENT = "text.no-tokenizer"
UNUSABLE = "text.tokenizer-unusable"


def tokenizer_file(folder: Files) -> str | None:
    """The file that defines a safetensors checkpoint's tokenizer."""
    for names in (
        ("tokenizer.json",),
        ("vocab.json", "merges.txt"),
        MARIAN,
        *((name,) for name in (*_LONE_FILES, *RANK_FILES)),
    ):
        if all(map(folder.exists, names)):
            return names[0]
    return SETTINGS if folder.exists(SETTINGS) and b'"ByT5Tokenizer"' in (folder.read(SETTINGS) or b"") else None


def obstacle(checkpoint: Checkpoint) -> Notice | None:
    """Why the checkpoint takes no text, if its headers and the names of its files show a reason."""
    if checkpoint.container != "gguf":
        if tokenizer_file(checkpoint.folder):
            return None
        return Notice(ABSENT, "no tokenizer.json, vocab.json with merges.txt, or other tokenizer is beside the weights")
    metadata = checkpoint.config or {}
    model, pre = metadata.get(MODEL_KEY), metadata.get(PRE_KEY)
    if model in (None, "none", "no_vocab"):
        return Notice(ABSENT, "the metadata holds no tokenizer", MODEL_KEY)
    if model not in ("llama", "gpt2", "gemma4", "bert", "t5"):
        return Notice(UNUSABLE, f"{MODEL_KEY} is {model!r:.60}, a kind of tokenizer that is not supported", MODEL_KEY)
    if model == "gpt2" and pre in (None, ""):
        return Notice(
            "text.pre-tokenizer-missing", f"the BPE tokenizer has no {PRE_KEY} to say how text is cut", PRE_KEY
        )
    if model == "gpt2" and not (isinstance(pre, str) and pre in PRE_TOKENIZERS):
        return Notice("text.pre-tokenizer-unknown", f"{PRE_KEY} is {pre!r:.60}, an unknown pre-tokenizer", PRE_KEY)
    for key in (
        (TOKENS_KEY,) if model in ("llama", "bert", "t5") or pre == "kimi-k2" else (TOKENS_KEY, "tokenizer.ggml.merges")
    ):
        if key not in metadata:
            return Notice(UNUSABLE, f"the tokenizer has no {key}", key)
    return None


class SideFiles:
    """Reads the small files beside the weights, each once. A damaged one counts as absent, and `damaged` tells why."""

    def __init__(self, folder: Files) -> None:
        self._folder = folder
        self._texts: dict[str, str | None] = {}
        self._tables: dict[str, dict[str, Any]] = {}
        self.damaged: dict[str, str] = {}
        self.with_bom: list[str] = []

    def text(self, name: str) -> str | None:
        """A UTF-8 file, with line ends as Python's text mode gives them."""
        if name not in self._texts:
            self._texts[name] = self._read(name)
        return self._texts[name]

    def table(self, name: str) -> dict[str, Any]:
        """A file that holds a JSON object; empty if there is none."""
        if name not in self._tables:
            text = self.text(name)
            try:
                self._tables[name] = {} if text is None else parse_object(text)
            except ValueError as error:
                self.damaged[name] = f"{name} is not valid JSON: {error}"
                self._tables[name] = {}
        return self._tables[name]

    def _read(self, name: str) -> str | None:
        try:
            if (data := self._folder.read(name)) is None:
                return None
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise UnicodeError("it is in UTF-16, and must be saved as UTF-8")
            if data.startswith(codecs.BOM_UTF8):
                self.with_bom.append(name)
            return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except (CheckpointError, OSError, UnicodeError) as error:
            self.damaged[name] = f"{name} cannot be read: {error}"
            return None


def declared_stops(checkpoint: Checkpoint, files: SideFiles) -> dict[int, str]:
    """The ids that the configs or the metadata give as stop tokens, each with the first place that gives it."""
    config = checkpoint.config or {}
    if checkpoint.container == "gguf":
        places = {key: config.get(key) for key in STOP_KEYS}
    else:
        tables = {
            "config.json": config,
            "config.json's text_config": config.get("text_config"),
            GENERATION: files.table(GENERATION),
        }
        places = {name: table.get("eos_token_id") for name, table in tables.items() if isinstance(table, Mapping)}
    stops: dict[int, str] = {}
    for place, value in places.items():
        for token in token_ids(value):
            stops.setdefault(token, place)
    return stops


def generation_stops(checkpoint: Checkpoint, files: SideFiles) -> set[int]:
    """The declared stop ids, without those of config.json if generation_config.json overrides them."""
    chosen = [] if checkpoint.container == "gguf" else token_ids(files.table(GENERATION).get("eos_token_id"))
    return set(chosen or declared_stops(checkpoint, files))


def token_ids(value: object) -> list[int]:
    """The ids in a setting that is one id or a list of them."""
    values = value if isinstance(value, list | tuple) else [value]
    return [token for token in values if type(token) is int and token >= 0]


def tokenizer_settings(files: SideFiles) -> dict[str, Any]:
    """tokenizer_config.json, with the older special_tokens_map.json merged in as transformers merges it.

    Further special tokens end up in a list under `extra_special_tokens`, and those that have names under NAMED.
    """
    extra, additional = "extra_special_tokens", "additional_special_tokens"
    settings = dict(files.table(SETTINGS))
    older = {} if "added_tokens_decoder" in settings else files.table("special_tokens_map.json")
    if additional in settings and not settings.get(extra):
        settings[extra] = settings.pop(additional)
    named: dict[str, Any] = {}
    listed: list[Any] | None = None
    for value in (settings.get(extra), older.get(extra)):
        if isinstance(value, dict):
            named, listed = named | value, None
        elif isinstance(value, list):
            listed = [*(listed or ()), *value]
    settings |= older
    if listed is None and isinstance(fallback := settings.get(additional), list):
        listed = fallback
    if not named and isinstance(saved := settings.get(NAMED), dict):
        named = saved
    return settings | {extra: listed or [], NAMED: named}


def chat_template(files: SideFiles, settings: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The chat template, or why the one that the checkpoint has is unusable."""
    source = "chat_template.jinja"
    template: Any = files.text(source)
    if template is None and source not in files.damaged:
        source, template = SETTINGS, settings.get("chat_template")
    if template is None and source not in files.damaged:
        source = "chat_template.json"
        template = files.table(source).get("chat_template")
    if source in files.damaged:
        return None, files.damaged.pop(source)
    if isinstance(template, list) and template:
        template = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        if "default" not in template:
            return None, f"none of the chat templates in {source} is named 'default'"
        template = template["default"]
    if template and not isinstance(template, str):
        return None, f"the chat template in {source} is not a string"
    return template or None, None


def tool_template(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str | None:
    """The template named `tool_use`, which transformers takes when it is given tools."""
    listed = settings.get("chat_template")
    if isinstance(listed, list):
        listed = {str(each.get("name")): each.get("template") for each in listed if isinstance(each, dict)}
    found = SideFiles(checkpoint.folder).text("additional_chat_templates/tool_use.jinja")
    found = found or (listed.get("tool_use") if isinstance(listed, dict) else None)
    return found if isinstance(found, str) else None
