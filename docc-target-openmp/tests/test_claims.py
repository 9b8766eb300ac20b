"""How a team shares the items of a kernel."""

import subprocess
from pathlib import Path

import docc_target_openmp
from docc.codegen import INCLUDE


def test_each_item_is_claimed_once_and_a_late_thread_is_relieved(tmp_path):
    headers = [f"-I{INCLUDE}", f"-I{Path(docc_target_openmp.__file__).with_name('include')}"]
    source, program = Path(__file__).with_name("claims.c"), tmp_path / "claims"
    subprocess.run(["gcc", "-O1", "-pthread", *headers, source, "-o", program], check=True)
    for threads in (1, 2, 3, 8, 64):
        assert subprocess.run([program, str(threads)]).returncode == 0, threads
