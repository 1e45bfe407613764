"""How `nemotron_h_moe` is loaded. Its class is in the file of `nemotron_h`."""

from enginecheck.runtimes.llamacpp.architectures import nemotron_h
from enginecheck.runtimes.llamacpp.converters import Converter

CONVERTERS: dict[str, Converter] = {}
LOADING = nemotron_h.LOADING
