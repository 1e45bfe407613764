"""mT5: T5 v1.1 with a larger vocabulary. Nothing is scaled before its head, whatever the config says of tying."""

from enginecheck.families.encoder_decoders import t5

DEFAULTS = t5.DEFAULTS | {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
DEFAULTS |= {"feed_forward_proj": "gated-gelu"}
FAMILY = t5.family("MT5", DEFAULTS, scaled=False)
