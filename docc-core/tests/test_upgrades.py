"""A process that runs while docc is upgraded leaves nothing that others would take for theirs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docc.compiler import keys

SCRIPT = """
import sys
from pathlib import Path
import docc.errors

header = Path(docc.errors.__file__).parents[1] / "codegen/include/docc_math.h"

def upgrade(moment):
    if moment == sys.argv[1]:
        header.write_text(header.read_text() + "/* new */")

upgrade("before the compiler is imported")
from docc.compiler import cache, keys
upgrade("before the first key")
key = keys.digest("graph")

def fill(folder):
    upgrade("during the build")
    (folder / "built").write_text(header.read_text()[-9:])

files, hit = cache.cached(key, fill)
print(hit, files["built"] == b"/* new */")
"""


@pytest.mark.parametrize(
    "moment", ["before the compiler is imported", "before the first key", "during the build"]
)
def test_neither_version_gets_what_was_built_during_an_upgrade(tmp_path, moment):
    installed = Path(keys.__file__).parents[1]
    copy = shutil.copytree(installed, tmp_path / "site/docc")
    environment = {"PYTHONPATH": str(copy.parent), "DOCC_CACHE_DIR": str(tmp_path / "cache")}

    def run(moment="never"):
        command = [sys.executable, "-c", SCRIPT, moment]
        return subprocess.check_output(command, env=os.environ | environment, text=True).split()

    assert run(moment) == ["False", "True"]
    assert [run(), run()] == [["False", "True"], ["True", "True"]]
    shutil.copy(installed / "codegen/include/docc_math.h", copy / "codegen/include")
    assert run() == ["False", "False"]
