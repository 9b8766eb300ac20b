"""Builds client.c and client.cpp, and talks to them."""

import itertools
import subprocess
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from .checks import output_of
from .releases import HERE

# In the order of `docc_dtype` and of `docc_status`.
DTYPES = [np.dtype(x) for x in ("f4", "f8", "f2", ml_dtypes.bfloat16, *"bhiqBHIQ?")]
STATUSES = ["OK", "INPUT", "FILE", "DEVICE", "MEMORY", "INDEX", "DIVISION"]
COMPILERS = {"c": ("gcc", "-std=c99"), "cpp": ("g++", "-std=c++17")}


class Refusal(Exception):
    """Its text starts with the name of the status."""


class Client:
    @staticmethod
    @contextmanager
    def start(program, path, device="cpu"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([program, path, device], **pipes) as process:
            yield Client(process)
        assert process.returncode == 0

    def __init__(self, process):
        self.process = process
        self._answer()

    def _answer(self):
        status, _, text = self.process.stdout.readline().partition(" ")
        assert status, f"the client has ended with status {self.process.wait()}"
        if int(status):
            raise Refusal(f"{STATUSES[int(status)]}: {text}")
        return text.strip()

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return self._answer()

    def __call__(self, *inputs):
        return self.tensors("forward", len(inputs), *map(spelled, inputs))

    def tensors(self, *words):
        numbers = map(int, self.ask(*words).split())

        def counted():
            return list(itertools.islice(numbers, next(numbers)))

        tensors = [(DTYPES[dtype], counted(), counted()) for dtype in numbers]
        return [np.frombuffer(bytes(data), dtype).reshape(shape) for dtype, shape, data in tensors]


def spelled(x):
    return " ".join(map(str, (DTYPES.index(x.dtype), x.ndim, *x.shape, x.nbytes, *x.tobytes())))


def build(language, folder_with_headers, program, *flags):
    flags = *flags, "-Wall", "-Werror", f"-I{folder_with_headers}/include"
    output_of(*COMPILERS[language], *flags, HERE / f"client.{language}", "-o", program, "-ldl")
    return program
