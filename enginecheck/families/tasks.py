"""Which task a checkpoint is for: its class and modules.json choose among those that its family has."""

from dataclasses import replace
from functools import partial

from enginecheck.families import classes
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family
from enginecheck.families.registry import declaration
from enginecheck.families.spelling import RANK
from enginecheck.loader import Checkpoint
from enginecheck.program import TracedTensor
from enginecheck.program.task import ANSWER, CLASSIFY, CLASSIFY_DECODED, EMBED, FILL, GENERATE, TAG, Task
from enginecheck.refusals import Findings, Program

_BY_ENDING = {"ForSequenceClassification": CLASSIFY, "ForTokenClassification": TAG, "ForQuestionAnswering": ANSWER}

# The decoders for which transformers has a class with each head.
_ALL_THREE = (
    "arcee bloom exaone4 falcon gpt2 gpt_neo gpt_neox llama ministral ministral3 mistral mixtral mpt nemotron qwen2"
    " qwen2_moe qwen3 qwen3_moe qwen3_next seed_oss smollm3"
)
_NO_ANSWER = (
    "biogpt deepseek_v3 gemma gemma2 glm glm4 gpt_bigcode gpt_oss helium persimmon phi phi3 stablelm starcoder2"
)
_ONLY_CLASSIFY = "deepseek_v2 gemma3_text hunyuan_v1_dense hunyuan_v1_moe minicpm3 olmo olmo2 olmo3 qwen3_5_text"
DECODERS: dict[Task, frozenset[str]] = {
    CLASSIFY: frozenset(f"{_ALL_THREE} {_NO_ANSWER} {_ONLY_CLASSIFY} gptj opt".split()),
    TAG: frozenset(f"{_ALL_THREE} {_NO_ANSWER}".split()),
    ANSWER: frozenset(f"{_ALL_THREE} gptj opt".split()),
}
_PARTLY_CAUSAL = ("deepseek_v32", "glm_moe_dsa", "gpt_neo")
# Their class for answers keeps the base model under "transformer.", and not under "model.".
_UNDER_TRANSFORMER = "arcee exaone4 llama ministral nemotron qwen2 qwen3 qwen3_moe qwen3_next seed_oss smollm3"


def asks_to_embed(checkpoint: Checkpoint) -> bool:
    """Whether modules.json, a class without a head, or a GGUF's pooling makes it an embedding model."""
    pipeline = checkpoint.pipeline
    if checkpoint.container == "gguf":
        return _pooling(checkpoint) in (1, 2, 3)
    return pipeline.embeds if pipeline else classes.declared(checkpoint.config or {}).is_bare


def _pooling(checkpoint: Checkpoint) -> object:
    metadata = checkpoint.config or {}
    return metadata.get(f"{metadata.get('general.architecture')}.pooling_type")


def for_gguf(family: Family, checkpoint: Checkpoint, embed: bool) -> Family:
    """The same for a GGUF. Converters leave it to the user to ask a classifier for its scores."""
    if family.task == GENERATE:
        wanted = embed and asks_to_embed(checkpoint)
        return replace(family, task=EMBED, left_out={r"output\.": "the head"}) if wanted else family
    if family.task.encoder_decoder:
        return family
    pooling = _pooling(checkpoint)
    ranks = pooling == RANK or (pooling is None and "cls.output.weight" in checkpoint.tensors)
    return replace(family, task=CLASSIFY) if ranks else family


def for_task(
    family: Family, model_type: str, config: Config, checkpoint: Checkpoint, findings: Findings, embed: bool
) -> Family:
    """The family as the checkpoint's task has it. A decoder that can generate does so, unless it is to `embed`."""
    name = classes.declared(checkpoint.config or {}).name
    asked = next((task for ending, task in _BY_ENDING.items() if name.endswith(ending)), None)
    if family.task == EMBED:
        return replace(family, task=_of_encoder(family, name, asked, checkpoint, findings))
    if family.task.encoder_decoder:
        return _of_encoder_decoder(family, name, checkpoint, findings)
    if family.task != GENERATE:
        return family
    # A multimodal model takes pictures only to generate. Its bare class also gives the hidden states of a text.
    own = isinstance(declaration(model_type), Family)
    instead = (embed and (own or not checkpoint.pipeline)) or (own and not _can_generate(family, config, checkpoint))
    if instead and asks_to_embed(checkpoint):
        _require_known_mask(model_type, config, findings)
        left_out = {**family.left_out, rf"({'|'.join((*family.heads, 'score'))})\.": "the head"}
        return replace(family, task=EMBED, left_out=left_out, bodies=(*family.bodies, *[""] * own))
    if asked and own and model_type in DECODERS[asked] and classes.Declared(name).is_of(model_type, *family.classes):
        _require_known_mask(model_type, config, findings)
        moved = asked == ANSWER and model_type in _UNDER_TRANSFORMER.split()
        return replace(family, task=asked, bodies=("transformer.", "") if moved else family.bodies)
    classes.refuse_classifiers(checkpoint.config or {}, findings)
    return family


def _require_known_mask(model_type: str, config: Config, findings: Findings) -> None:
    if config.given("is_causal") and config.values["is_causal"] is not True and model_type in _PARTLY_CAUSAL:
        why = f"is_causal is off, and in {model_type} transformers lifts the causal mask only in part"
        findings.refuse(Program(why, code="program.stray-key", key="is_causal"))


def _can_generate(family: Family, config: Config, checkpoint: Checkpoint) -> bool:
    values = config.values
    if values.get("is_causal") is False or values.get("use_bidirectional_attention") in (True, "all"):
        return False
    tied = values.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings"))
    stored = any(f"{head}.weight" in checkpoint.tensors for head in family.heads)
    return bool(tied or stored) and not classes.is_classifier(checkpoint.config or {})


def _of_encoder(family: Family, name: str, asked: Task | None, checkpoint: Checkpoint, findings: Findings) -> Task:
    if not name or asks_to_embed(checkpoint) or classes.Declared(name).is_bare:
        return EMBED
    if asked:
        return asked
    if name.endswith("ForMaskedLM"):
        return FILL
    if name.endswith("ForPreTraining") and family.pretraining:
        return family.pretraining
    findings.refuse(_unknown_head(name))
    return EMBED


def _unknown_head(name: str) -> Program:
    why = f"architectures names {name}, whose head is not known"
    return Program(why, code="task.unknown-class", key="architectures")


def _of_encoder_decoder(family: Family, name: str, checkpoint: Checkpoint, findings: Findings) -> Family:
    """A bare class still generates, with its embedding for a head."""
    if family.encoder_alone and (name.endswith("EncoderModel") or checkpoint.pipeline):
        encoder, left_out = family.parts["encoder"], {r"(transformer\.)?(decoder|lm_head)\.": "the decoder"}
        return replace(encoder, forward=partial(_embedding, encoder), left_out=left_out)
    if checkpoint.pipeline:
        why = "sentence-transformers' modules are not known on top of this family"
        findings.refuse(Program(why, code="module.unknown", key="modules.json"))
    if family.classifies and name.endswith("ForSequenceClassification"):
        return replace(family, task=CLASSIFY_DECODED)
    if name and not name.endswith(("ForConditionalGeneration", "Model")):
        findings.refuse(_unknown_head(name))
    return family


def _embedding(encoder: Family, m: Builder) -> TracedTensor:
    from enginecheck.families.blocks.encoder_decoder import ENCODER_WORDS, SHARED, pass_over_shared
    from enginecheck.families.blocks.pooling import sentence_embedding

    if m.config.flag("is_decoder"):
        raise m.config.invalid("is_decoder", "false in an encoder")
    pass_over_shared(m, (SHARED, ENCODER_WORDS))
    return sentence_embedding(m, encoder.forward(m))
