"""Twins: tiny checkpoints with a source's config, tensor names, depth and head size, and seeded random weights."""

from enginecheck.runtimes.twins.keys import Change
from enginecheck.runtimes.twins.refusals import NoTwin
from enginecheck.runtimes.twins.shrinking import Shrunk, shrink_config, shrunk_configs
from enginecheck.runtimes.twins.tokenizer import token_text
from enginecheck.runtimes.twins.writing import Twin, write_twin

__all__ = ["Change", "NoTwin", "Shrunk", "Twin", "shrink_config", "shrunk_configs", "token_text", "write_twin"]
