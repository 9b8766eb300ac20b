"""benchmarks/gpu.py finds docc where nothing is installed, and runs on the stand-in."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.mark.parametrize("spec", ["cuda:sm_90"])
def test_it_gets_as_far_as_asking_pytorch_for_a_gpu(stand_in, tmp_path):
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("docc", "platformdirs")):
            (tmp_path / entry.name).symlink_to(entry)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-S", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "docc can build for sm_90, NVRTC" in done.stderr.splitlines()[-1]


@pytest.mark.skipif("DOCC_TEST_ALL" not in os.environ, reason="takes minutes: set DOCC_TEST_ALL=1")
def test_a_dry_run_gets_every_result_right(need):
    need("g++", target="cuda:sm_90")
    done = subprocess.run([sys.executable, SCRIPT, "--dry-run"], capture_output=True, text=True)
    assert done.returncode == 0 and "decoding, batch 1, int4" in done.stdout, (
        done.stdout + done.stderr
    )
