"""From a text's tokens to its embedding, by the modules of sentence-transformers."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError
from enginecheck.loader.pipeline import MODEL_SETTINGS, MODULES, Module
from enginecheck.program import TracedTensor
from enginecheck.program.task import CLASSIFY, EMBED
from enginecheck.refusals import Program

# In the order in which the old flags put them side by side: the mode, its flag, and the op's name for it.
_MODES = {
    "cls": ("cls_token", "first"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "all"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "sqrt"),
    "weightedmean": ("weightedmean_tokens", "weighted"),
    "lasttoken": ("lasttoken", "last"),
}
_IN_GGUF = ("all", "all", "first", "last")
_ACTIVATIONS = {"Identity": None, **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")}}
_OF_SENTENCE = dict.fromkeys(("module_input_name", "module_output_name"), (None, "sentence_embedding"))
_TEXT_METHODS = ({"method": "forward", "method_output_name": name} for name in ("last_hidden_state", "logits"))
_METHODS = [each | form for each in _TEXT_METHODS for form in ({}, {"format": "flat"})]


def sentence_embedding(m: Builder, x: TracedTensor, default: str = "all") -> TracedTensor:
    """[1, size]. Without modules.json, it is the `default` pooling alone."""
    if m.gguf:  # where llama.cpp does not pool, and gives each token's state, `embed` takes their mean
        if (number := m.config.count("pooling_type")) >= len(_IN_GGUF):
            raise m.config.invalid("pooling_type", f"at most {len(_IN_GGUF)}")
        return x.pool(_IN_GGUF[number])
    if not m.pipeline or not check_pipeline(m):
        return x.pool(default)
    pooling, *rest = m.pipeline.modules[1:]
    x = x.pool(*_pooling(m, pooling))
    for module in rest:
        if module.kind == "Dense":
            x = _dense(m, x, module)
        elif module.kind == "LayerNorm":
            gain, bias = (m.weight(f"//{module.path}/norm.{name}", x.size()) for name in ("weight", "bias"))
            x = x.layer_norm(gain, bias)
        elif module.kind == "Normalize":
            _require(m, module, _OF_SENTENCE)
            x = x.unit_length()
    return x


def check_pipeline(m: Builder) -> bool:
    """Refuse what is damaged or unknown in a sentence-transformers folder. False if its modules cannot be traced."""
    if not (pipeline := m.pipeline):
        return True
    for name, why in pipeline.damaged.items():
        m.findings.refuse(Program(why, code="module.damaged", key=name))
    kinds = [module.kind for module in pipeline.modules]
    first = ["Transformer", "Pooling"] if m.task == EMBED else ["Transformer"]
    later = ("Dense", "Normalize", "LayerNorm", "Dropout") if m.task == EMBED else ()
    strange = [kind for at, kind in enumerate(kinds) if kind not in (first[at : at + 1] or later)]
    if pipeline.damaged:
        pass
    elif strange:
        _unknown(m, f"the module {strange[0][:120]} is not known, or not in that place", MODULES)
    elif len(kinds) < len(first) or pipeline.modules[0].path:
        _unknown(m, f"{MODULES} does not start with this folder's {' and a '.join(first)}", MODULES)
    elif not pipeline.embeds and (pipeline.model_type, m.task) != ("CrossEncoder", CLASSIFY):
        _unknown(m, f"a {pipeline.model_type[:80]} with this head is not known", MODEL_SETTINGS)
    else:
        _check_transformer(m, pipeline.modules[0])
        _check_prompts(_settings(pipeline.settings, MODEL_SETTINGS))
        return True
    m.left_out[r"[^/]+/"] = "the modules' weights"
    return False


def _unknown(m: Builder, why: str, key: str) -> None:
    m.findings.refuse(Program(why, code="module.unknown", key=key))


def _settings(values: Mapping[str, Any], file: str, **defaults: Any) -> Config:
    return Config(values, defaults, f"{file}: ")


def _require(m: Builder, module: Module, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, values in allowed.items():
        if (value := module.settings.get(key)) not in values:
            _unknown(m, f"{key} is {value!r:.80} in {module.file}, which is not known", module.file)


def _check_transformer(m: Builder, module: Module) -> None:
    """The engine applies these settings to the text."""
    c = _settings(module.settings, module.file, max_seq_length=None, do_lower_case=None, modality_config=None)
    c.optional_size("max_seq_length"), c.flag("do_lower_case")
    free = ("max_seq_length", "do_lower_case", "modality_config", "unpad_inputs", "backend")
    allowed: dict[str, tuple[Any, ...]] = {key: (None, {}) for key in module.settings if key not in free}
    allowed["transformer_task"] = (None, "feature-extraction" if m.task == EMBED else "sequence-classification")
    allowed["module_output_name"] = (None, "token_embeddings" if m.task == EMBED else "scores")
    _require(m, module, allowed)
    for modality, method in c.block("modality_config").items():
        if modality not in (("text", "message") if m.task == EMBED else ("text",)) or method not in _METHODS:
            _unknown(m, f"the modality {modality[:40]!r} in {module.file} is not known", module.file)


def _check_prompts(c: Config) -> None:
    prompts = c.block("prompts") if c.given("prompts") else {}
    if not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise c.invalid("prompts", "an object of strings")
    if c.values.get("default_prompt_name") not in (None, "query", "document", *prompts):
        raise c.invalid("default_prompt_name", "one of the prompts")
    if c.given("truncate_dim"):
        c.optional_size("truncate_dim")


def _module_config(module: Module, **defaults: Any) -> Config:
    if not module.settings:
        raise ConfigError(module.file, f"{module.file[:120]} is missing or empty", "module.damaged")
    return _settings(module.settings, module.file, **defaults)


def _pooling(m: Builder, module: Module) -> list[str]:
    flags = {f"pooling_mode_{flag}": mode for mode, (flag, _) in _MODES.items()}
    c = _module_config(module, include_prompt=True, **dict.fromkeys(flags))
    c.flag("include_prompt")
    modes = [mode for flag, mode in flags.items() if c.flag(flag)] or ["mean"]
    if c.given("pooling_mode"):
        modes = [c.text("pooling_mode")] if isinstance(c.get("pooling_mode"), str) else list(c.items("pooling_mode"))
    if not modes or not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise c.invalid("pooling_mode", f"among {', '.join(_MODES)}")
    known = (*flags, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
    _require(m, module, {key: () for key in module.settings if key not in known})
    return [_MODES[mode][1] for mode in modes]


def _dense(m: Builder, x: TracedTensor, module: Module) -> TracedTensor:
    c = _module_config(module, bias=True, activation_function="torch.nn.Tanh")
    _require(m, module, {**_OF_SENTENCE, "use_residual": (None, False)})
    if c.size("in_features") != x.size():
        raise c.invalid("in_features", f"the {x.size()} values that it is given")
    package, _, name = c.text("activation_function").rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        _require(m, module, {"activation_function": ()})
    x = m.linear(x, f"//{module.path}/linear", c.size("out_features"), c.flag("bias"))
    activation = _ACTIVATIONS.get(name)
    return x.activate(activation) if activation else x
