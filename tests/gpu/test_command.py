"""benchmarks/gpu.py finds docc where nothing is installed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


@pytest.mark.parametrize("spec", ["cuda:sm_90"])
def test_it_gets_as_far_as_asking_pytorch_for_a_gpu(stand_in, tmp_path):
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("docc", "platformdirs")):
            (tmp_path / entry.name).symlink_to(entry)
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-S", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "docc can build for sm_90, NVRTC" in done.stderr.splitlines()[-1]
