"""Runs on_device.py with PyTorch's CUDA build, on the stand-in for libcudart."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from docc.plugins import find_target
from docc.testing.gpu import StandIn


@pytest.mark.skipif("DOCC_TEST_GPU" in os.environ, reason="on_device.py runs by itself on a GPU")
def test_pytorch_with_tensors_on_the_stand_in(need, monkeypatch):
    need("g++", target="cuda:sm_90")
    monkeypatch.syspath_prepend(benchmarks := Path(__file__).parents[2] / "benchmarks")
    headers = runpy.run_path(str(benchmarks / "gpu.py"))["runtime_headers"]()
    stand_in = StandIn(find_target("cuda:sm_90"), headers)
    tests = Path(__file__).with_name("on_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "torch", "-p", "no:cacheprovider", tests]
    environment = {**os.environ, **stand_in.environment}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
