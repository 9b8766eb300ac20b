import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "tensor_parallel.py"


def test_tensor_parallel_mlp_on_two_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "DOCC_CACHE_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": interface}
    output = subprocess.check_output(
        [*torchrun, *loopback, EXAMPLE], env=environment, text=True, timeout=300
    )
    reports = dict(re.findall(r"rank (\d) of 2 agrees .* left to PyTorch: (.*)", output))
    assert sorted(reports) == ["0", "1"]
    for names in reports.values():
        assert "all_reduce" in names
        assert all("c10d" in name for name in names.split(", "))
