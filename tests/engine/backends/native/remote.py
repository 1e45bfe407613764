"""Runs the C library in another process, which may be emulated or sanitised. driver.c is the other end."""

import atexit
import subprocess
from bisect import bisect_right

import numpy as np


class Remote:
    """Stands in for a Library. Each run sends every array whose address was taken, and copies back what changed."""

    def __init__(self, library, command):
        self.formats, self.kernels = library.formats, library.kernels
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.instruction_sets = self.process.stdout.readline().decode().split()
        self.bf16_set = self.process.stdout.readline().decode().strip()
        self.arrays = {}
        atexit.register(self.process.communicate)

    def watch(self, address):
        self.arrays = {}

        def noted(array):
            self.arrays[address(array)] = array
            return address(array)

        return noted

    def open(self, name, threads, tokens, instructions, count):
        return self.instruction_sets.index(name.decode()), threads, tokens

    def close(self, machine):
        pass

    def run(self, machine, step, instructions, count):
        starts = sorted(self.arrays)

        def locate(word):
            start = starts[bisect_right(starts, word) - 1]
            return (start, word - start) if 0 <= word - start < max(self.arrays[start].nbytes, 1) else None

        # Only records hold int64, and no count or double in them looks like the address of an array.
        arrays = [np.array([step, instructions], np.int64)]
        numbers, pointers = {}, []
        for number, array in enumerate(arrays):
            for index, word in enumerate(array.tolist() if array.dtype == np.int64 else ()):
                if target := locate(word):
                    if target[0] not in numbers:
                        numbers[target[0]] = len(arrays)
                        arrays.append(self.arrays[target[0]])
                    pointers += [number, index, numbers[target[0]], target[1]]

        header = [*machine, count, len(arrays), len(pointers) // 4]
        self.process.stdin.write(np.array(header, np.int64).tobytes())
        for array in arrays:
            self.process.stdin.write(np.array([array.nbytes, array.ctypes.data % 4], np.int64).tobytes())
            self.process.stdin.write(array.tobytes())
        self.process.stdin.write(np.array(pointers, np.int64).tobytes())
        self.process.stdin.flush()

        for array in arrays:
            data = self.process.stdout.read(array.nbytes)
            assert len(data) == array.nbytes, f"the driver ended with status {self.process.wait()}"
            after = np.frombuffer(data, array.dtype).reshape(array.shape)
            if array is self.arrays[step]:
                array[0] = after[0]
            elif array.dtype != np.int64 and data != array.tobytes():
                array[:] = after
