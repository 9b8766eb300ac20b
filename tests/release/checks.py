"""What the tests of this folder share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DOCC = Path(sys.executable).with_name("docc")


def assert_same(got, want):
    """Today's docc runs the release's own kernels, so not even the rounding may differ."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours.astype(float), theirs.astype(float))


def assert_close(got, want):
    """For float32 results of another library than the one that was recorded."""
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_safetensors(params, path):
    save_file(params, path)
    return Path(path)
