import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from docc.cli import main


@pytest.fixture
def docc(folder, affine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, array in zip(("a=x.npy", "pick.npy"), affine.inputs(), strict=True):
        np.save(name, array)
    return lambda command, *rest: (main([command, str(folder), *rest]), *capsys.readouterr())


def test_inspect(docc, folder):
    status, said, _ = docc("inspect", "--weights")
    assert status == 0 and "input     x: float32[rows, 8]\n" in said and "1 <= rows" in said
    assert "toy.so for toy" in said and "%n\\n: float32[8]" in said
    installed = Path(sysconfig.get_path("scripts"), "docc")
    assert json.loads(subprocess.check_output([installed, "inspect", "--json", folder]))["inputs"]


def test_run(docc, affine):
    assert docc("run", "a=x.npy", "pick.npy")[0] == 0
    assert np.load("output0.npy").tolist() == [[9.5] * 8] * 2
    safetensors.numpy.save_file(affine.weights(2), "other")
    options = "-o", "a/b", "--device", "toy", "--params", "other"
    _, said, _ = docc("run", "pick=pick.npy", *options, "x=a=x.npy")
    assert "row: float32[1, 8] -> a/b/output1.npy" in said
    assert np.load("a/b/output1.npy").tolist() == [[18.5] * 8]


def test_bench(docc):
    status, said, _ = docc("bench", "a=x.npy", "pick.npy", "-d", "toy", "--number", "4")
    assert status == 0 and said.startswith("median 250 ms, mean 250 ms")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "pick.npy"], "expected 2 inputs"),
        (["run", "pick.npy", "pick.npy"], "expected float32[rows, 8], but got int64[1]"),
        (["run", "none.npy"], "No such file"),
        (["run", "cut.npy"], "cut.npy is not a whole .npy file"),
        (["run", "objects.npy"], "objects.npy is not a whole .npy file of numbers"),
        (["run", "y=pick.npy", "pick.npy"], "no input 'y'"),
        (["run", "-o", "one.npy"], "-o must name a folder"),
        (["bench", "--repeat", "0"], "repeat must be"),
        (["compile", "-o", "out"], "is not a file"),
    ],
)
def test_errors_are_one_line(docc, arguments, message):
    Path("cut.npy").write_bytes(Path("pick.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    status, _, said = docc(*arguments)
    assert status == 1 and message in said and said.count("\n") == 1
