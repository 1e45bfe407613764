"""Loads the C library, and reads what it offers."""

import ctypes
import re
import sys
from collections.abc import Callable
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("kernels.lib.so")  # as in setup.py


class Kernel(NamedTuple):
    number: int
    fields: dict[str, bool]  # in the C struct's order; True for a double


class Library:
    """The functions of csrc/library.h. ctypes lets go of the GIL during each."""

    def __init__(self, path: Path) -> None:
        functions = ctypes.CDLL(str(path))
        number, pointer = ctypes.c_int64, ctypes.c_void_p
        self.open, self.run, self.close = functions.ec_open, functions.ec_run, functions.ec_close
        self.open.argtypes, self.open.restype = (ctypes.c_char_p, number, number, pointer, number), pointer
        self.run.argtypes, self.run.restype = (pointer, pointer, pointer, number), None
        self.close.argtypes, self.close.restype = (pointer,), None
        for function in (functions.ec_instruction_set, functions.ec_format, functions.ec_kernel):
            function.argtypes, function.restype = (number,), ctypes.c_char_p

        self.instruction_sets = _listed(functions.ec_instruction_set)  # best first
        functions.ec_bf16_set.restype = ctypes.c_char_p
        self.bf16_set = (functions.ec_bf16_set() or b"").decode()  # the one that has BF16 instructions, if any
        self.formats = {name: number for number, name in enumerate(_listed(functions.ec_format))}
        self.kernels: dict[str, Kernel] = {}
        for index, declaration in enumerate(_listed(functions.ec_kernel)):
            name, body = declaration.split(":")
            fields = {
                field: line.split()[0] == "double"
                for line in body.split(";")
                for field in re.findall(r"(\w+)\s*(?:,|$)", line)
            }
            self.kernels[name] = Kernel(index, fields)


def _listed(item: Callable[[int], bytes | None]) -> list[str]:
    return [text.decode() for text in takewhile(bool, map(item, count())) if text]


def _why_not_built(platform: str, fitting_cpu: bool) -> str:
    """A compiler is advised only where one would help."""
    if platform == "win32":
        return "its C library cannot be built for Windows; install enginecheck under WSL to use it"
    if not fitting_cpu:
        return "its C library needs a 64-bit Python on a little-endian CPU"
    return "its C library was not built; install a C compiler (GCC or Clang), then install enginecheck again"


@cache
def load() -> Library | str:
    """The library, or why there is none."""
    if not PATH.exists():
        return _why_not_built(sys.platform, sys.maxsize > 1 << 32 and sys.byteorder == "little")
    try:
        return Library(PATH)
    except (OSError, AttributeError) as error:
        return f"its C library does not load: {error}"
