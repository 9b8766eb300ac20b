"""docc.hpp, docc.h, the runtime and the kernels together, under ASan and UBSan.

DOCC_TEST_SANITIZERS=thread chooses others, and DOCC_TEST_ROUNDS=100 fuzzes that many times longer.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from docc.builder import Builder
from docc.compiler import linking
from docc.runtime import Generator

SANITIZERS = os.environ.get("DOCC_TEST_SANITIZERS", "address,undefined")
FLAGS = [f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"]
LONGER = int(os.environ.get("DOCC_TEST_ROUNDS", 1))


def build(model, program, home, flags):
    """Export the model for the CPU and the toy, and compile the program to `home / "run"`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CC", " ".join(["gcc", *flags]))
        patch.setattr(linking, "_FLAGS", (*linking._FLAGS, "-fno-wrapv"))
        folder = model.export(home / "model", "sequential", "toy")
    strict = ["-std=c++17", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{folder}/include"]
    source = Path(__file__).with_name(program)
    subprocess.run(["g++", *strict, *flags, source, "-o", home / "run", "-ldl"], check=True)
    return folder


@pytest.fixture(scope="module")
def scenario(affine, tmp_path_factory):
    home = tmp_path_factory.mktemp("native")
    folder = build(affine, "scenarios.cpp", home, FLAGS)

    def run(name, place, rounds=0):
        shutil.copytree(folder, place)
        subprocess.run([home / "run", name, place.name, str(rounds)], check=True, cwd=place.parent)

    return run


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        *[("errors", 0), ("devices", 0), ("threads", 200)],
        *[("fuzz_weights", 20_000 * LONGER), ("fuzz_manifest", 1_000 * LONGER)],
    ],
)
def test_scenario(scenario, tmp_path, name, rounds):
    scenario(name, tmp_path / "a modèl", rounds)


@pytest.mark.parametrize("how", ["replaced", "overwritten"])
def test_a_folder_that_was_exported_anew_gives_the_new_code(scenario, tmp_path, how):
    b = Builder()
    b.output(-b.input("x", (1,)))
    b.build("sequential").save(tmp_path / "model.new")
    scenario(how, tmp_path / "model")


def test_c_and_cpp_generate_what_python_does(chain, folder, tmp_path):
    sanitized = build(chain, "generation.cpp", tmp_path, FLAGS)
    generator = Generator(chain.export(tmp_path / "plain", "sequential"))
    tokens = generator.generate([3, 4], 40, 1.5, 30, 0.9, 2**63 + 5, stop_tokens=[])
    expected = " ".join(map(str, tokens)) + " \n"
    for device in ("cpu", "toy"):
        said = subprocess.check_output([tmp_path / "run", sanitized, device, folder], text=True)
        assert said == 2 * expected


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sessions(log, tmp_path, sanitizers):
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    folder = build(log, "sessions.cpp", tmp_path, flags)
    # ThreadSanitizer cannot start where the kernel spreads addresses widely.
    fixed = ["setarch", "-R"] if sanitizers == "thread" else []
    if fixed and subprocess.run([*fixed, "true"]).returncode:
        pytest.skip("needs to switch off the randomising of addresses")
    for device in ("cpu", "toy"):
        subprocess.run([*fixed, tmp_path / "run", folder, device], check=True)
