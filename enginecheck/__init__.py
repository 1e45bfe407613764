"""Turn a checkpoint into a loaded engine, or into every reason why not.

Names are imported on first use, so that a plain check pays neither for NumPy nor for the engine.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from enginecheck.version import __version__ as __version__

if TYPE_CHECKING:
    from enginecheck.checks.batch import check_many as check_many
    from enginecheck.checks.diffing import diff as diff
    from enginecheck.checks.loading import load as load
    from enginecheck.checks.probing import probe as probe
    from enginecheck.checks.verdict import check as check
    from enginecheck.checks.verifying import verify as verify
    from enginecheck.engine.encoder.pointers import DevicePtr as DevicePtr
    from enginecheck.engine.engine import ContextFull as ContextFull
    from enginecheck.engine.engine import Engine as Engine
    from enginecheck.engine.engine import Session as Session
    from enginecheck.engine.serving.limits import Busy as Busy
    from enginecheck.engine.serving.results import Completion as Completion
    from enginecheck.engine.serving.results import StreamEvent as StreamEvent
    from enginecheck.engine.serving.results import TokenLogprob as TokenLogprob
    from enginecheck.engine.serving.results import Usage as Usage
    from enginecheck.engine.serving.settings import RequestSettings as RequestSettings
    from enginecheck.engine.serving.stream import Stream as Stream
    from enginecheck.lowering import *  # noqa: F403
    from enginecheck.lowering.units.vision import ViTBlock as ViTBlock
    from enginecheck.program import *  # noqa: F403
    from enginecheck.program.interpreter import interpret as interpret
    from enginecheck.program.tape import Tape as Tape
    from enginecheck.program.tape import TapeAction as TapeAction
    from enginecheck.program.tape import backward as backward
    from enginecheck.refusals import *  # noqa: F403
    from enginecheck.refusals.comparison import Diff as Diff
    from enginecheck.refusals.comparison import Difference as Difference
    from enginecheck.refusals.verification import Verification as Verification
    from enginecheck.repair.distill.decay import WeightDecay as WeightDecay
    from enginecheck.repair.distill.decay import WeightDecayConfig as WeightDecayConfig
    from enginecheck.repair.fixing import fix as fix
    from enginecheck.repair.result import Fixed as Fixed
    from enginecheck.repair.result import NotFixed as NotFixed
    from enginecheck.runtimes.probing.process import EngineError as EngineError
    from enginecheck.text.errors import TextError as TextError
    from enginecheck.text.replies.parts import ToolCall as ToolCall
    from enginecheck.writer.records import FixError as FixError

_NAMES = {
    "checks.batch": "check_many",
    "checks.diffing": "diff",
    "checks.loading": "load",
    "checks.probing": "probe",
    "checks.verdict": "check",
    "checks.verifying": "verify",
    "engine.engine": "ContextFull Engine Session",
    "engine.serving.limits": "Busy",
    "engine.serving.results": "Completion StreamEvent TokenLogprob Usage",
    "engine.serving.settings": "RequestSettings",
    "engine.serving.stream": "Stream",
    "text.errors": "TextError",
    "text.replies.parts": "ToolCall",
    "engine.encoder.pointers": "DevicePtr",
    "lowering.units.vision": "ViTBlock",
    "lowering": "Plan Target TargetError load_target lower",
    "program": "Graph Mask Rope Routing ShapeError Temperature TracedTensor Tracer trace",
    "program.interpreter": "interpret",
    "program.tape": "Tape TapeAction backward",
    "refusals": "Attention CheckpointError EmbeddingScale Ffn Format Limit LogitSoftcap Memory MissingTensor Mixer "
    "Model Norm Notice Program Refusal Refused Report Shape UnreadTensor Values",
    "refusals.comparison": "Diff Difference",
    "refusals.verification": "Verification",
    "repair.distill.decay": "WeightDecay WeightDecayConfig",
    "repair.fixing": "fix",
    "repair.result": "Fixed NotFixed",
    "runtimes.probing.process": "EngineError",
    "writer.records": "FixError",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'enginecheck' has no attribute {name!r}")
        with import_module("enginecheck.collector").collecting_rarely():
            return getattr(import_module(f"enginecheck.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
