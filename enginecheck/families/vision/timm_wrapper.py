"""timm's plain ViTs. Their config names an architecture, whose sizes are in timm's code."""

import re
from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.stream import norm
from enginecheck.families.blocks.vision import NORMS, blocks, patch_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor
from enginecheck.program.task import CLASSIFY_IMAGES, EMBED_IMAGES

_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_PLAIN = re.compile(rf"vit_({'|'.join(_SIZES)})_patch(8|14|16|32)_(224|384)(\..*)?")
_DEFAULTS = {
    **dict.fromkeys(("embed_dim", "depth", "num_heads", "patch_size", "img_size", "init_values"), None),
    **{"in_chans": 3, "mlp_ratio": 4.0, "qkv_bias": True, "num_classes": 1000, "global_pool": "token"},
}


def section(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """The arguments that timm would build the model with."""
    outer = Config(config, {"pretrained_cfg": config, "model_args": None})
    found = _PLAIN.fullmatch(name := outer.text("architecture"))
    if not found:
        why = f"timm's {name[:80]!r} is not a plain ViT, such as vit_base_patch16_224"
        raise ConfigError("architecture", why, "program.unknown-family")
    given, stock = outer.block("model_args"), Config(outer.block("pretrained_cfg"), {}, "pretrained_cfg.")
    if unknown := [key for key in given if key not in _DEFAULTS and not key.endswith("_rate")]:
        raise ConfigError(f"model_args.{unknown[0]}", f"model_args.{unknown[0][:80]} may change the model")
    values: dict[str, Any] = dict(zip(("embed_dim", "depth", "num_heads"), _SIZES[found[1]], strict=True))
    values |= {"patch_size": int(found[2]), "img_size": int(found[3])}
    if stock.given("input_size"):
        values["in_chans"], *values["img_size"] = stock.items("input_size", 3)
    for table, key in ((stock.values, "num_classes"), (config, "num_classes"), (config, "num_labels")):
        values |= {"num_classes": table[key]} if key in table else {}
    return {**values, **given}, "model_args."


def forward(m: Builder) -> TracedTensor:
    c = m.config
    pooling, labels = c.text("global_pool"), c.count("num_classes")
    if pooling not in ("token", "avg"):
        raise c.invalid("global_pool", "token or avg")
    if labels:
        m.task = CLASSIFY_IMAGES
    x = patch_embedding(m, token=(1, 1), table=(1,))
    x = blocks(m, x, int(m.hidden * c.positive("mlp_ratio")), c.flag("qkv_bias"), bool(c.number("init_values", 0.0)))
    if pooling == "token":
        x = norm(m, x, "norm")
        return m.linear(x.pool("first"), "head", labels, bias=True) if labels else x
    if not labels:
        m.left_out[re.escape(m.name("fc_norm."))] = "the pooled image embedding"
        return x
    return m.linear(norm(m, x.pool("rest"), "fc_norm"), "head", labels, bias=True)


FAMILY = Family(
    forward,
    task=EMBED_IMAGES,
    defaults=_DEFAULTS | {"hidden_act": "gelu", "layer_norm_eps": 1e-6},
    keys={
        "hidden_size": "embed_dim",
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
        "num_channels": "in_chans",
        "image_size": "img_size",
    },
    norms=NORMS,
    names={"layers": "blocks"},
    bodies=("", "timm_model."),
    section=section,
)
