"""Whether llama.cpp loads a GGUF, whose keys and tensors the families account for as llama.cpp reads them."""

from dataclasses import replace
from functools import cached_property

from enginecheck.examine import needs
from enginecheck.examine.examined import Examined
from enginecheck.lowering import Target, load_target
from enginecheck.refusals import Findings, Format, Notice, Program, Refusal, UnreadTensor
from enginecheck.refusals.words import listed
from enginecheck.runtimes.llamacpp.assertions import metadata_faults
from enginecheck.runtimes.llamacpp.draft_layers import declared_faults
from enginecheck.runtimes.llamacpp.extras import LABELS, RANK, Extras
from enginecheck.runtimes.llamacpp.gguf_vocabulary import judge_vocabulary
from enginecheck.runtimes.llamacpp.hadamard import ROTATION, rotation_fault
from enginecheck.runtimes.llamacpp.loading import Numbers, loading
from enginecheck.runtimes.llamacpp.pinned import known
from enginecheck.runtimes.llamacpp.unused_tensors import draft_faults, scale_faults, unwaivable
from enginecheck.runtimes.runtime import Runtime, SetAside


class GgufRuntime(Runtime):
    """llama.cpp on a GGUF. The file's program is by definition llama.cpp's, so there is no reading to compare."""

    def __init__(self, examined: Examined, target: Target) -> None:
        super().__init__(examined, target)
        self._checkpoint, self._traced = examined.checkpoint, examined.traced
        self._metadata, self._architecture = examined.checkpoint.config or {}, str(examined.traced.family)

    def lists(self) -> Target:
        """A user's target can narrow llama.cpp's formats, and cannot widen them."""
        own = load_target("llama.cpp").formats
        formats = {role: names & own[role] - {"F64"} for role, names in self.target.formats.items()}
        formats["vector"] &= {"F32"}  # the CPU has no kernel that adds or multiplies by another type
        if self._architecture == "t5":  # it looks its biases up as rows, and `rules` holds its norms to F32
            formats["vector"] = formats["embedding"]
        return replace(self.target, formats=formats)

    def sets_aside(self) -> SetAside | None:
        """Keys that leave loading as it is, a Hadamard rotation, a reranker's or embedder's head, and scales."""
        graph, refusals = self._traced.graph, self._traced.findings.refusals
        if not (graph and refusals):
            return None
        found, architecture = Findings(), self._architecture
        extras = Extras(self._checkpoint, architecture, self.lists().formats["matrix"])
        keys = list(filter(extras.loads_key, (each.key or "" for each in refusals if each.code == needs.UNKNOWN_KEY)))
        for key in keys:
            found.note("llamacpp.loads", f"llama.cpp loads the file with {key[:160]}", key)
        if self._metadata.get(key := f"{architecture}.pooling_type") == RANK:
            keys += [key, *filter(extras.loads_key, self._metadata.keys() & {f"{architecture}.{LABELS}"})]
        if rotation := [key for key in self._metadata if key.startswith(ROTATION)]:
            keys += rotation
            if fault := rotation_fault(self._checkpoint, architecture):
                found.refuse(Program(fault[1], code="llamacpp.metadata", key=fault[0]))
            else:
                found.note("llamacpp.loads", "llama.cpp loads weights under a Hadamard rotation", rotation[0])
        extras.judge_head(found)
        scales = dict(extras.scales(graph.weights))
        if name := next((name for name, applied in scales.items() if applied), None):
            why = f"llama.cpp applies scales that the builtin engine does not, such as {name}"
            found.note("llamacpp.loads", why, name)
        if name := next((name for name, applied in scales.items() if not applied), None):
            why = f"llama.cpp loads {name}, and does not apply it in {architecture}"
            found.warn("llamacpp.unused-scale", why, name)
        return SetAside(set(keys), {*extras.head(), *scales}, found)

    def answers(self, need: Refusal | Notice) -> Findings | None:
        """No pattern of keys waives what enginecheck does not know of llama.cpp."""
        key = need.key
        if need.code in needs.TOKENIZER:
            return Findings() if self._traced.layers else None  # `rules` judges the tokenizer as llama.cpp does
        if need.code == "tensor.format":
            return Findings()  # it is of a tensor that is never computed with; `lists` covers the others
        if isinstance(need, UnreadTensor):
            return Findings([unwaivable(need, "GGUF")])
        if need.code == needs.UNKNOWN_KEY:
            if any(each.key == key for each in self._metadata_faults):
                return Findings()  # `rules` says what is wrong with it
            why = f"llama.cpp reads {key}, and enginecheck cannot vouch that it loads with this value"
            return Findings([Program(why, code="llamacpp.unverified", key=key)])
        return Findings([self._no_family(key)]) if need.code == needs.UNKNOWN_FAMILY else None

    def rules(self) -> Findings:
        """Its assertions on the metadata, the tensors that it counts, and its tokenizer."""
        found, tensors, depth = Findings(), self._checkpoint.tensors, self._traced.layers
        if self._traced.graph:
            found.refusals += self._metadata_faults
            ending = "_norm.weight" if self._architecture == "t5" else "token_types.weight"  # applied as it is stored
            plain = (each for name, each in tensors.items() if name.endswith(ending))
            found.refusals += [Format(each.name, each.format) for each in plain if each.format != "F32"]
            tables = (each for name, each in tensors.items() if name.endswith(".ffn_gate_tid2eid.weight"))
            found.refusals += [Format(each.name, each.format) for each in tables if each.format != "I32"]
            blocks = self._metadata[f"{self._architecture}.block_count"]
            shared = self._metadata.get("gemma4.attention.shared_kv_layers", 0) if self._architecture == "gemma4" else 0
            found.refusals += scale_faults(tensors, blocks - shared)
            if depth and depth < blocks:
                found.refusals += self._draft_faults(depth, blocks)
        if self._traced.task and self._traced.task.encoder_decoder:
            found.warn("llamacpp.no-server", "llama-server does not run an encoder-decoder's encoder")
        unread = [each for each in self.accounted.refusals if isinstance(each, UnreadTensor)]
        if waived := [each.tensor for each in filter(self.examined.waivers.covers, unread)]:
            why = f"llama.cpp does not load a file with unused tensors, even waived ones: {listed(waived, 1)}"
            found.refuse(Program(why, code="llamacpp.extra-tensors", key=waived[0]))
        if depth:
            judge_vocabulary(self._checkpoint, self._architecture, found)
        return found

    def _draft_faults(self, depth: int, blocks: int) -> list[Refusal]:
        tensors, keys = self._checkpoint.tensors, Numbers(self._metadata, self._architecture)
        if not (declare := loading(self._architecture).draft_layer):
            return draft_faults(tensors, depth, blocks, self._architecture)
        layers = {layer: declare(keys, layer, self._traced.vocabulary or 0) for layer in range(depth, blocks)}
        return [each for layer, wanted in layers.items() for each in declared_faults(tensors, keys, layer, wanted)]

    @cached_property
    def _metadata_faults(self) -> list[Refusal]:
        return metadata_faults(self._metadata, self._checkpoint.types, self._architecture) if self._traced.graph else []

    def _no_family(self, key: str | None) -> Program:
        if self._architecture in known("architectures"):
            why = f"llama.cpp has the architecture {self._architecture}, but enginecheck has no family for it in GGUF"
            return Program(f"{why}, and cannot vouch that this file loads", code="llamacpp.unverified", key=key)
        why = f"llama.cpp has no architecture {self._architecture[:80]!r}"
        advice = "Use the llama.cpp, or the fork of it, whose converter wrote this file."
        return Program(why, code="llamacpp.unsupported", key=key, advice=advice)
