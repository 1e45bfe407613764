"""The quantised files for benchmarks.engine, made by llama.cpp: python -m benchmarks.quantise MODEL-BF16.gguf"""

import ctypes
import sys

import llama_cpp

from benchmarks.engine import FORMATS


def main(source: str) -> None:
    if not source.endswith("-BF16.gguf"):
        raise SystemExit(__doc__)
    for format in FORMATS[1:]:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
        output = f"{source.removesuffix('BF16.gguf')}{format}.gguf"
        if llama_cpp.llama_model_quantize(source.encode(), output.encode(), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp could not write {output}")


if __name__ == "__main__":
    main(sys.argv[-1])
