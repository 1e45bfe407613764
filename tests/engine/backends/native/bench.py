"""Builds small routines and feeds them."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from enginecheck.engine.backends.base import Segment
from enginecheck.engine.calls import Buffer, Cache, Routine, State
from enginecheck.loader.formats.blocks import Blocks


class Bench:
    def __init__(self, create):
        self.create = create
        self.random = np.random.default_rng(0)
        self.widths, self.caches, self.states, self.backends = [], [], [], []

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def buffers(self, *widths, integer=False):
        self.widths += widths
        return [Buffer(len(self.widths) - len(widths) + i, width, integer) for i, width in enumerate(widths)]

    def cache(self, *shape):
        self.caches.append(Cache(len(self.caches), *shape))
        return self.caches[-1]

    def state(self, size):
        self.states.append(State(len(self.states), size))
        return self.states[-1]

    def matrix(self, format, rows, columns):
        """Weights at an odd address, and their values according to the gguf package."""
        kind = GGMLQuantizationType[format]
        block, size = GGML_QUANT_SIZES[kind]
        if block == 1:
            values = self.normal(rows, columns)
            raw = {"F32": values, "F16": values.astype("<f2"), "BF16": values.view("<u2")[:, 1::2].copy()}[format]
        else:  # any bits will do, if the block's scales come out moderate
            raw = self.random.integers(0, 256, (0, size), np.uint8)
            while len(raw) < rows * columns // block:
                blocks = self.random.integers(0, 256, (2 * rows * columns // block + 64, size), np.uint8)
                with np.errstate(all="ignore"):
                    peaks = np.abs(dequantize(blocks, kind)).max(1)
                raw = np.concatenate([raw, blocks[(peaks > 0.03) & (peaks < 8)]])
            raw = raw[: rows * columns // block]
        raw = raw.view(np.uint8).reshape(rows, -1)
        odd = np.empty(raw.size + 1, np.uint8)[1:].reshape(raw.shape)
        odd[:] = raw
        return Blocks(format, odd, columns), dequantize(raw, kind).astype(np.float64)

    def build(self, *calls, tokens=16, precision="exact", **options):
        routine = Routine(calls, tuple(self.widths), tuple(self.caches), tuple(self.states), tokens, precision)
        self.backends.append(self.create(routine, **options))
        return self.backends[-1]

    def run(self, call, inputs):
        """One call's output for one step."""
        rows = len(next(iter(inputs.values())))
        backend = self.build(call, tokens=rows)
        return feed(backend, inputs, call.out, [rows])

    def close(self):
        for backend in self.backends:
            backend.close()


def feed(backend, inputs, out, counts):
    """One session's rows of `out`, over steps of these sizes."""
    return feed_together(backend, [inputs], out, [[count] for count in counts])[0]


def feed_together(backend, sessions, out, steps):
    """Each session's rows of `out`. A session is {buffer: rows}, and a step has a count for each session."""
    memories = [backend.memory() for _ in sessions]
    results = [np.empty((0, out.width), backend.array(out).dtype) for _ in sessions]
    for counts in steps:
        ends = np.cumsum(counts)
        segments = []
        for inputs, memory, result, count, end in zip(sessions, memories, results, counts, ends, strict=True):
            for buffer, rows in inputs.items():
                backend.array(buffer)[end - count : end] = rows[len(result) : len(result) + count]
            segments += [Segment(memory, len(result), count)] if count else []
        backend.array(out)[:] = -12345  # a kernel must not rely on what its output held
        backend.step(segments, "all")
        parts = np.split(backend.array(out)[: ends[-1]], ends[:-1])
        results = [np.concatenate(pair) for pair in zip(results, parts, strict=True)]
    return results


def assert_close(got, want, tolerance=2e-6):
    """Every row is within `tolerance`, as the norm of its error over its own."""
    want = np.reshape(want, (len(want), -1))
    assert got.shape == want.shape
    assert (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max() <= tolerance
