"""The GGUF architecture `olmoe`."""

from dataclasses import replace

from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import olmoe

ARCHITECTURE = Architecture("olmoe", "olmoe", family=replace(olmoe.FAMILY, gguf=Gguf(head="required")))
