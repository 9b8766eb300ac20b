"""A release's exports from C and C++, with today's headers."""

from contextlib import ExitStack

import numpy as np
import pytest

from .checks import assert_close, assert_same, write_safetensors
from .clients import COMPILERS, Client, Refusal, build, spelled


@pytest.fixture(scope="module", params=COMPILERS)
def language(request):
    return request.param


@pytest.fixture(scope="module")
def todays_program(language, todays_export, tmp_path_factory):
    return build(language, todays_export, tmp_path_factory.mktemp(language) / "client")


@pytest.fixture
def load(todays_program):
    def start(path, device="cpu", program=todays_program):
        return stack.enter_context(Client.start(program, path, device))

    with ExitStack() as stack:
        yield start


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
