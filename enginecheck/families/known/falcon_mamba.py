"""Falcon Mamba: Mamba 1 whose step, B and C are normalised, with no gain. Its GGUF spelling is Mamba's."""

from dataclasses import replace
from functools import partial

from enginecheck.families.known import mamba

FAMILY = replace(
    mamba.FAMILY,
    forward=partial(mamba.forward, inner_norm=mamba.weightless),
    defaults={**mamba.FAMILY.defaults, "mixer_rms_eps": 1e-6},
    inert=(*mamba.FAMILY.inert, "use_falcon_mambapy"),
    gguf=None,
)
