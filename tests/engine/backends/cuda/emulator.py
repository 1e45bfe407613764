"""Compiles kernels' source for the CPU, and runs launches of it."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none", "-pipe"]
# Kernels in different modules have one name, and each library must call its own.
FLAGS += ["-fno-semantic-interposition", "-fvisibility-inlines-hidden", "-Wl,-Bsymbolic", "-I", str(HERE)]


class Emulator:
    """Keeps its libraries in `folder`, by a hash of their source."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._runtime = self._build((HERE / "fibers.cpp").read_text(), "-O2")
        self.launch = ctypes.CDLL(self._runtime).launch
        self.launch.restype = ctypes.c_char_p

    def _build(self, text, *options):
        everything = [text, (HERE / "emulation.h").read_text(), *FLAGS, *options]
        path = self.folder / f"{hashlib.sha256(repr(everything).encode()).hexdigest()[:24]}.so"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            command = [COMPILER, *FLAGS, "-x", "c++", "-", "-x", "none", *options, "-o", partial]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            partial.replace(path)
        return str(path)

    def compile(self, code):
        """The kernels in CUDA source, by name."""
        names = re.findall(r"^KERNEL (\w+)", code, re.MULTILINE)
        text = "\n".join(['#include "emulation.h"', code, *(f"EXPORT({name})" for name in names)])
        library = ctypes.CDLL(self._build(text, "-Og", self._runtime))
        return {name: Kernel(self, library, name) for name in names}


class Kernel:
    def __init__(self, emulator, library, name):
        self._launch, self._call, self.name = emulator.launch, library[f"{name}_call"], name
        letters = library[f"{name}_letters"]
        letters.restype = ctypes.c_char_p
        self._letters = letters().decode()

    def bind(self, grid, threads, arguments, shared_bytes):
        """A function that runs the launch, with the arguments' bytes as they are now."""
        letters = "".join("f" if each.dtype == np.float32 else str(each.nbytes // 4) for each in arguments)
        if letters != self._letters:
            raise TypeError(f"{self.name} takes {self._letters}, and was given {letters}")
        data = np.frombuffer(b"".join(each.tobytes().ljust(32, b"\0") for each in arguments), np.uint64).copy()
        pointers = (ctypes.c_void_p * len(arguments))(*range(data.ctypes.data, data.ctypes.data + data.nbytes, 32))

        def run(_keep=data):
            if problem := self._launch(self._call, pointers, *(*grid, 1, 1)[:3], threads, shared_bytes):
                raise RuntimeError(f"{self.name}: {problem.decode()}")

        return run
