"""A release's exports from C and C++, with today's headers."""

import itertools
import subprocess
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest

from .checks import assert_close, assert_same, output_of, write_safetensors
from .releases import HERE

# In the order of `docc_dtype` and of `docc_status`.
DTYPES = [np.dtype(x) for x in ("f4", "f8", "f2", ml_dtypes.bfloat16, *"bhiqBHIQ?")]
STATUSES = ["OK", "INPUT", "FILE", "DEVICE", "MEMORY", "INDEX", "DIVISION"]
COMPILERS = {"c": ("gcc", "-std=c99"), "cpp": ("g++", "-std=c++17")}


class Refusal(Exception):
    """Its text starts with the name of the status."""


class Client:
    """Talks to client.c or client.cpp."""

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
        numbers = map(int, self.ask("forward", len(inputs), *map(spelled, inputs)).split())

        def counted():
            return list(itertools.islice(numbers, next(numbers)))

        tensors = [(DTYPES[dtype], counted(), counted()) for dtype in numbers]
        return [np.frombuffer(bytes(data), dtype).reshape(shape) for dtype, shape, data in tensors]


def spelled(x):
    return " ".join(map(str, (DTYPES.index(x.dtype), x.ndim, *x.shape, x.nbytes, *x.tobytes())))


def build(language, folder_with_headers, program):
    flags = "-Wall", "-Werror", f"-I{folder_with_headers}/include"
    output_of(*COMPILERS[language], *flags, HERE / f"client.{language}", "-o", program, "-ldl")
    return program


@pytest.fixture(scope="module", params=COMPILERS)
def language(request):
    return request.param


@pytest.fixture(scope="module")
def todays_program(language, todays_export, tmp_path_factory):
    return build(language, todays_export, tmp_path_factory.mktemp(language) / "client")


@pytest.fixture
def load(todays_program):
    def start(path, device="cpu", program=todays_program):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(stack.enter_context(subprocess.Popen([program, path, device], **pipes)))
        return Client(started[-1])

    started = []
    with ExitStack() as stack:
        yield start
    assert {process.returncode for process in started} <= {0}


def test_the_description_and_calls(export, load):
    client, facts = load(export.folder), export.description
    assert client.ask("describe") == "".join(
        f"{name}: {dtype}[{', '.join(map(str, shape))}];"
        for side in ("input", "output")
        for name, dtype, shape in zip(
            *(facts[f"{side}_{what}"] for what in ("names", "dtypes", "shapes")), strict=True
        )
    )
    for inputs in [*export.refused, []]:
        with pytest.raises(Refusal, match=r"^INPUT"):
            client(*inputs)
    for inputs, outputs in export.calls:
        assert_same(client(*inputs), outputs)
    assert client.ask("threads", 3) == "3"


def test_new_weights(export, load):
    client, params = load(export.folder), export.new_params
    contents = write_safetensors(params, "new.safetensors").read_bytes()
    for command in [
        ("file", "new.safetensors"),
        ("memory", len(contents), *contents),
        ("set", len(params), *(f"{name} {spelled(x)}" for name, x in params.items())),
    ]:
        client.ask(*command)
        assert_same(client(*export.inputs), export.new_outputs)
        client.ask("file", export.folder / "weights.safetensors")
        assert_same(client(*export.inputs), export.outputs)


def test_errors(release, load):
    export = release.export("tied")
    client = load(export.folder)
    with pytest.raises(Refusal, match=r"^INDEX"):
        client(np.int64([1, 11]))
    with pytest.raises(Refusal, match=r"^FILE"):
        client.ask("file", "absent.safetensors")
    with pytest.raises(Refusal, match=r"^DEVICE"):
        client.ask("move", "rocm")
    assert_same(client(*export.inputs), export.outputs)


def test_one_library_by_its_path(release, load):
    export = release.export("libraries")
    assert_close(load(export.folder / "sequential.so")(*export.inputs), export.outputs)


def test_on_a_gpu(release, gpu, load):
    export = release.export("libraries")
    client = load(export.folder, "cuda")
    assert_close(client(*export.inputs), export.outputs)
    client.ask("file", write_safetensors(export.new_params, "new.safetensors"))
    assert client.ask("move", "cpu") == "cpu"
    assert_same(client(*export.inputs), export.new_outputs)
    assert client.ask("move", "cuda:1") == "cuda:1"
    assert_close(client(*export.inputs), export.new_outputs)


def test_a_program_with_the_releases_headers_runs_or_refuses_todays_export(
    release, language, todays_export, load, tmp_path
):
    program = build(language, release.export("static").folder, tmp_path / "old")
    try:
        client = load(todays_export, program=program)
    except Refusal as refusal:
        assert str(refusal).startswith("FILE") and "version" in str(refusal)
    else:
        assert_same(client(np.float32([1, 2])), [np.float32([2, 4])])
