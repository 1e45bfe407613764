"""The GGUF architecture `nemotron_h_moe`, which llama.cpp computes as it does `nemotron_h`."""

from enginecheck.families.architectures import nemotron_h

ARCHITECTURE = nemotron_h.ARCHITECTURE._replace(name="nemotron_h_moe")
