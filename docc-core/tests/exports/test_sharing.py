"""Processes that load the same weights hold them once, and need nothing more of the folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from docc.builder import Builder
from docc.runtime import GraphExecutor

MIB = 1 << 20
X = np.ones((1, 2048), np.float32)

SERVER = """
import sys, numpy as np
from docc.runtime import GraphExecutor
run = GraphExecutor(sys.argv[1])
for line in sys.stdin:
    print(eval(line), flush=True)
"""
CALL = "run(np.ones((1, 2048), 'f4'))[0].mean()"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """64 MiB of weights. Ones give ones."""
    b, params = Builder(), {f"w{n}": np.full((2048, 2048), 1 / 2048, np.float32) for n in range(4)}
    x = b.input("x", X.shape)
    for name in params:
        x = b.linear(x, b.input(name))
    b.output(x)
    b.build("openmp", params=params).save(folder := tmp_path_factory.mktemp("large"))
    return folder


@pytest.fixture
def links(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"docc-{os.geteuid()}"


class Server(subprocess.Popen):
    def __init__(self, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__([sys.executable, "-c", SERVER, folder], text=True, **pipes)

    def ask(self, expression):
        print(expression, file=self.stdin, flush=True)
        return float(self.stdout.readline())

    def memory(self, key):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{key}:")[1].split()[0]) * 1024


def stores(links):
    return {link.stat().st_ino for link in links.iterdir() if link.exists()}


def test_processes_that_start_together_share_one_packed_copy(large, links):
    with Server(large) as a, Server(large) as b, Server(large) as c:
        assert [server.ask(CALL) for server in (a, b, c)] == [1, 1, 1]
        assert len(list(links.iterdir())) == 3 and len(stores(links)) == 1
        for server in (a, b, c):
            assert server.memory("VmHWM") < 1.1 * 64 * MIB + 60 * MIB
            assert server.memory("VmRSS") - server.memory("RssAnon") > 64 * MIB
            assert server.memory("RssAnon") < 60 * MIB
        a.kill(), a.wait()
        with Server(large) as late:
            assert late.ask(CALL) == b.ask(CALL) == 1 and len(stores(links)) == 1


def test_a_killed_process_leaves_no_weights_behind(large, links):
    with Server(large) as server:
        server.ask(CALL), server.kill()
    assert len(list(links.iterdir())) == 1 and not stores(links)
    GraphExecutor(large)
    assert not list(links.iterdir())


def test_the_folder_may_be_overwritten_and_deleted(large, links, tmp_path):
    folder = shutil.copytree(large, tmp_path / "model")
    with Server(folder) as server:
        server.ask("0")
        for file in (folder / "weights.safetensors", folder / "openmp.so"):
            file.write_bytes(b"\xff" * 100)
        assert server.ask(CALL) == 1
        shutil.rmtree(folder)
        assert server.ask(CALL) == server.ask("run.params['w3'].sum() / 2048") == 1


def test_other_weights_get_a_store_of_their_own(large, links):
    first, second = GraphExecutor(large), GraphExecutor(large)
    for factor in (2, 3):
        second.load_params({**first.params, "w1": first.params["w1"] * factor})
        assert (first(X)[0].mean(), second(X)[0].mean(), len(stores(links))) == (1, factor, 2)
    second.load_params(large / "weights.safetensors")
    assert second(X)[0].mean() == len(stores(links)) == 1


def test_a_folder_that_others_can_write_is_not_used(large, links):
    links.mkdir()
    links.chmod(0o777)
    run = GraphExecutor(large)
    assert run(X)[0].mean() == 1 and not list(links.iterdir())
