"""How `seed_oss` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converters import Converter, for_classes

CONVERTERS = for_classes(Converter("seed_oss", bare=True), "SeedOss")
