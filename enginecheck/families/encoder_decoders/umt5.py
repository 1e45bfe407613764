"""UMT5: T5 with mT5's sizes, and a relative-position bias of its own in each layer."""

from enginecheck.families.encoder_decoders import mt5, t5

FAMILY = t5.family("UMT5", mt5.DEFAULTS, each_layer=True)
