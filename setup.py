"""Builds the native backend's C library. Without a compiler the install goes on, and the engine runs on NumPy."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("enginecheck/engine/backends/native/csrc")

# Contraction is off so that a sum rounds alike wherever the compiler inlines it.
FLAGS = ["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]


class BuildLibrary(build_ext):
    """The library is loaded with ctypes: it needs no Python headers, and its name is not that of a module."""

    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + ".lib.so"

    def build_extension(self, extension):
        """Each instruction set takes about half a minute to compile, so they are compiled side by side."""
        compile_some = self.compiler.compile

        def compile_all(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_some([source], **options)[0], sources))

        self.compiler.compile = compile_all
        super().build_extension(extension)


class Wheel(bdist_wheel):
    """The library depends on the platform alone, so one wheel serves every Python, a free-threaded one too."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


library = Extension(
    "enginecheck.engine.backends.native.kernels",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
)

# The library needs POSIX threads, so on Windows no compiler is looked for.
libraries = [] if sys.platform == "win32" else [library]

setup(ext_modules=libraries, cmdclass={"build_ext": BuildLibrary, "bdist_wheel": Wheel})
