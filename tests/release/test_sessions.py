"""A release's state, entries, paths, random numbers, rounded weights and generators."""

import pickle

import numpy as np
import pytest

from docc.cli import main
from docc.errors import InputError
from docc.runtime import Generator, GraphExecutor

from .checks import assert_same
from .clients import Client, build, spelled
from .exporting_sessions import play

pytestmark = pytest.mark.since("0.2.0")


@pytest.fixture
def records(release, monkeypatch):
    monkeypatch.chdir(folder := release.exported_by("exporting_sessions.py"))
    return lambda name: pickle.loads((folder / f"{name}.record").read_bytes())


@pytest.fixture(params=["log", "varied", "quantised", "generator"])
def name(request):
    return request.param


def assert_results(got, record):
    for ours, theirs in zip(got, record["results"], strict=True):
        assert_same(ours, theirs)


def test_from_python(records, name):
    run = (Generator if name == "generator" else GraphExecutor)(name)
    assert_results(play(run, records(name)["steps"]), records(name))


def test_the_releases_pickle_goes_on_from_its_state(records, name):
    record = records(name)
    run = pickle.loads(record["pickled"])
    assert_same(run(**record["steps"][0][2]), record["after_pickle"])


@pytest.fixture(scope="module")
def program(todays_export, tmp_path_factory):
    """The C++ interface calls that of C for each of these steps."""
    return build("cpp", todays_export, tmp_path_factory.mktemp("cpp") / "client", "-DSESSIONS")


def test_from_cpp(records, name, program):
    def obey(command, *given):
        if command == "call":
            inputs = (f"{key} {spelled(x)}" for key, x in given[1].items())
            return client.tensors("call", given[0], len(given[1]), *inputs)
        if command == "generate":
            return [np.int64(client.ask(command, len(given[0]), *given[0]).split())]
        return client.tensors(command, *given)

    with Client.start(program, name) as client:
        assert_results([obey(*step) for step in records(name)["steps"]], records(name))


def test_inputs_that_need_their_names(records):
    with pytest.raises(InputError, match="by name"):
        GraphExecutor("log")(*records("log")["steps"][0][2].values())


def test_the_commands(records, capsys):
    sampling = "-n", "6", "--temperature", "0.9", "--top-k", "20", "--top-p", "0.9", "--seed", "5"
    assert main(["generate", "generator", "w9", *sampling]) == 0
    (tokens,) = records("generator")["results"][-1]
    assert capsys.readouterr().out.split() == [f"w{token}" for token in tokens if token != 63]
    for name, line in {"log": "state     rows", "varied": "path ", "generator": "[63]"}.items():
        assert main(["inspect", name]) == 0 and line in capsys.readouterr().out
