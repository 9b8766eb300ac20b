"""What is written, and what becomes of damaged files in Python and in C."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from docc.builder import Builder
from docc.errors import FormatError, OptionError, TargetError
from docc.exporter import Extras, write_folder
from docc.runtime import GraphExecutor
from docc.runtime.manifest import Bundle, read_extra, read_manifest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def run_in_c(folder, tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "run"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{folder}/include"]
    subprocess.run(["cc", *flags, EXAMPLES / "c/main.c", "-o", program, "-ldl"], check=True)
    return lambda *arguments: subprocess.run([program, *arguments], capture_output=True, text=True)


def test_the_layout(folder):
    files = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    libraries, headers = {"openmp.so", "toy.so"}, {"include/docc.h", "include/docc.hpp"}
    assert files == {"manifest.json", "weights.safetensors", *libraries, *headers}
    assert len({(folder / file).stat().st_mode for file in files}) == 1
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]
    listing = subprocess.check_output(["readelf", "-d", folder / "openmp.so"], text=True)
    needed = set(re.findall(r"NEEDED.*\[(\w+)", listing))
    assert "libgomp" in needed and needed <= {"libc", "libm", "libgomp"}


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_the_c_example(run_in_c, folder, device):
    assert "y: first element 1.5\n" in run_in_c(folder, device).stdout


def test_the_cmake_example(folder, copy, tmp_path, need):
    need("g++")
    build = tmp_path / "build"
    subprocess.run(["cmake", "-S", EXAMPLES / "cmake", "-B", build, f"-DMODEL={copy}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    for device in ("cpu", "toy:1"):
        said = subprocess.check_output([build / "run_model", folder, device], text=True)
        assert "y: first element 1.5\n" in said


def cut(name, length):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:length])


def swap(name, old, new):
    def change(folder):
        content = (folder / name).read_bytes()
        assert old in content
        (folder / name).write_bytes(content.replace(old, new))

    return change


def another_library(folder):
    b = Builder()
    b.output(-b.input("x", (1,)))
    b.build("openmp").save(folder / "other")
    (folder / "other/openmp.so").replace(folder / "openmp.so")


def reseal(folder):
    """As if the library had been exported as it is now."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    manifest["libraries"][0]["crc32"] = f"{zlib.crc32((folder / 'openmp.so').read_bytes()):08x}"
    (folder / MANIFEST).write_text(json.dumps(manifest))


def zeros(name, start, end):
    def change(folder):
        content = bytearray((folder / name).read_bytes())
        assert any(content[start:end])
        content[start:end] = bytes(end - start)
        (folder / name).write_bytes(content)

    return change


def weights_of_another_model(folder):
    """They fit, as they may when a copy of a new export is half done."""
    b, params = Builder(), GraphExecutor(folder).params
    b.output(b.input("x", (8, 8)) + b.input("w") + b.input("bias") + b.input("half"))
    b.build("openmp", params=params).save(folder / "other")
    (folder / "other" / WEIGHTS).replace(folder / WEIGHTS)


def weights_of(**arrays):
    return lambda folder: safetensors.numpy.save_file(arrays, folder / WEIGHTS)


def fifo(name):
    return lambda folder: (folder / name).unlink() or os.mkfifo(folder / name)


WEIGHTS, MANIFEST = "weights.safetensors", "manifest.json"
DAMAGE = [
    (lambda folder: (folder / MANIFEST).unlink(), "manifest.json: No such file"),
    (cut(MANIFEST, -4), "truncated or is not JSON"),
    (cut(MANIFEST, 0), "truncated or is not JSON"),
    (fifo(MANIFEST), "not a regular file"),
    (lambda folder: os.truncate(folder / MANIFEST, 1 << 30), "the limit is 16777216"),
    (lambda folder: (folder / MANIFEST).write_text("[" * 100_000), "truncated or is not JSON"),
    (swap(MANIFEST, b'_version": 1', b'_version": 3'), "version 3, but this .* versions up to 2"),
    (swap(MANIFEST, b'"model_id": "', b'"model_id": "f'), "model [0-9a-f]{32}, but expected f"),
    (swap(MANIFEST, b'"file"', b'"name"'), "incomplete"),
    (swap(MANIFEST, b"openmp.so", b"../copy/openmp.so"), "incomplete|is not in"),
    (lambda folder: (folder / "openmp.so").unlink(), "openmp.so: No such file"),
    (cut("openmp.so", 9000), r"truncated: expected \d+ bytes, found 9000"),
    (cut("openmp.so", 10), "truncated or no library"),
    (another_library, "openmp.so is damaged or from another export"),
    (lambda folder: another_library(folder) or reseal(folder), "openmp.so belongs to model"),
    (zeros("openmp.so", 8192, 12288), "openmp.so is damaged"),
    (swap("openmp.so", b"\n", b"\r\n"), "openmp.so is damaged|truncated"),
    (zeros(WEIGHTS, -40, -36), "weights.safetensors is damaged"),
    (weights_of_another_model, "weights.safetensors belongs to model"),
    (lambda folder: (folder / WEIGHTS).unlink(), "weights.safetensors: No such file"),
    (fifo(WEIGHTS), "not a regular file"),
    (cut(WEIGHTS, -1), r"truncated: expected \d+ bytes, found \d+"),
    (cut(WEIGHTS, 30), r"truncated: expected at least \d+ bytes, found 30"),
    (cut(WEIGHTS, 0), "truncated: expected at least 8 bytes, found 0"),
    (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "past the limit"),
    (swap(WEIGHTS, b'"shape"', b'"shapy"'), "damaged header: expected dtype, shape or data_offs"),
    (swap(WEIGHTS, b"F32", b"C64"), r"expected float32\[.*\], but got C64"),
    (swap(WEIGHTS, b"[0,32]", b"[4,36]"), "overlap"),
    (weights_of(w=np.ones((8, 9), "f4")), r'"w": expected float32\[8, 8\], but got float32\[8, 9'),
    (weights_of(w=np.ones((8, 8), "f2")), r"but got float16\[8, 8\]"),
    (weights_of(v=np.ones(1)), 'no weight "v"'),
    (weights_of(), 'expected the weight "w"'),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_damage_is_named(copy, run_in_c, affine, damage, message):
    earlier = GraphExecutor(copy)
    damage(copy)
    with pytest.raises(FormatError, match=message):
        GraphExecutor(copy)
    done = run_in_c(copy)
    assert done.returncode == 1 and re.search(message, done.stderr)
    assert earlier(*affine.inputs())[0][0, 0] == 9.5


def test_a_manifest_that_tools_have_reformatted(copy, run_in_c):
    text = json.dumps(json.loads((copy / MANIFEST).read_bytes()), sort_keys=True, indent="\t")
    (copy / MANIFEST).write_text(text, "utf-8-sig", newline="\r\n")
    assert GraphExecutor(copy, "toy").input_count == 2
    assert run_in_c(copy, "toy").returncode == 0


def test_a_damaged_library_spoils_only_its_own_device(copy, run_in_c):
    (copy / "toy.so").unlink()
    assert GraphExecutor(copy).device == "cpu"
    assert run_in_c(copy / "openmp.so").returncode == 0


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "xop" in Path("/proc/cpuinfo").read_text().split(),
    reason="needs an x86 processor without the extensions of AMD's Bulldozer",
)
def test_a_cpu_that_lacks_instructions_gets_a_message_or_the_next_library(
    affine, run_in_c, tmp_path
):
    folder = affine.export(tmp_path / "model", "openmp:bdver2", "openmp:x86-64-v2")
    assert GraphExecutor(folder)(*affine.inputs())[0][0, 0] == 9.5
    assert run_in_c(folder).returncode == 0
    message = "needs (SSE4A|XOP), which this machine lacks"
    with pytest.raises(TargetError, match=message):
        GraphExecutor(folder / "openmp.so")
    assert re.search(message, run_in_c(folder / "openmp.so").stderr)


def test_a_library_for_another_family_of_cpus_gets_a_message(copy, run_in_c):
    with open(copy / "openmp.so", "r+b") as library:
        library.seek(18)
        library.write(b"\xf3\0")  # The machine field of the ELF header: RISC-V.
    reseal(copy)
    with pytest.raises(TargetError, match="another family of CPUs"):
        GraphExecutor(copy)
    assert "another family of CPUs" in run_in_c(copy).stderr


def test_a_new_export_replaces_the_old_and_keeps_what_others_put_there(copy, affine):
    (copy / "notes.txt").write_text("mine")
    old = GraphExecutor(copy)
    b = Builder()
    b.output(-b.input("x", (1,)))
    b.build("openmp").save(copy)
    assert (copy / "notes.txt").read_text() == "mine" and not (copy / "toy.so").exists()
    assert GraphExecutor(copy)(np.ones(1, "f4")) == [-1]
    assert old.to("toy")(*affine.inputs())[0][0, 0] == 9.5


def test_exporting_again_leaves_the_folder_and_others_files_as_they_are(copy, affine, monkeypatch):
    (copy / "include/mine.h").write_text("mine")
    monkeypatch.chdir(copy)
    with open("server.log", "w") as log:
        affine.export(".", "openmp")
        log.write("after")
    assert Path("server.log").read_text() == "after" and Path("include/mine.h").exists()
    Path("sequential.so").write_text("mine")
    with pytest.raises(FormatError, match=r"sequential\.so is no part of the export"):
        affine.export(".", "sequential")
    assert Path("sequential.so").read_text() == "mine"
    assert GraphExecutor(".")(*affine.inputs())[0][0, 0] == 9.5

    Path("empty").mkdir(mode=0o700)
    monkeypatch.chdir("empty")
    affine.export(".", "openmp")
    assert Path(MANIFEST).exists() and Path().stat().st_mode & 0o777 == 0o700


def test_extra_files_come_and_go_with_their_export_unless_they_are_the_users(
    folder, copy, run_in_c
):
    def export(**files):
        extras = Extras({f"{name}.txt": text for name, text in files.items()}, {"note": [1]})
        write_folder(copy, Bundle.read(folder), GraphExecutor(folder).params, extras)
        return {file.stem: file.read_bytes() for file in copy.glob("*.txt")}

    (copy / "mine.txt").write_bytes(b"mine")
    assert export(a=b"1", b=b"2", c=b"3") == {"a": b"1", "b": b"2", "c": b"3", "mine": b"mine"}
    manifest = read_manifest(copy)
    assert manifest["note"] == [1] and read_extra(copy, manifest, "a.txt") == b"1"
    assert read_extra(copy, manifest, "mine.txt") is None and run_in_c(copy).returncode == 0

    (copy / "c.txt").write_bytes(b"edited")
    with pytest.raises(FormatError, match=r"c\.txt was changed"):
        read_extra(copy, manifest, "c.txt")
    for name in ("mine", "c"):
        with pytest.raises(FormatError, match=rf"{name}\.txt is no part of the export"):
            export(**{name: b"new"})
    assert export(a=b"4") == {"a": b"4", "c": b"edited", "mine": b"mine"}
    for name in ("../a.txt", "manifest.json", "weights.safetensors"):
        with pytest.raises(OptionError, match="cannot carry"):
            Extras({name: b""})


def test_a_weights_file_of_ones_own_needs_no_checksum(copy, affine, run_in_c):
    weights_of(**affine.weights(2), half=np.array(0.5, "f4"))(copy)
    assert GraphExecutor(copy)(*affine.inputs())[0][0, 0] == 18.5
    assert "first element 2.5" in run_in_c(copy).stdout


@pytest.mark.parametrize("length", [0, 1, 3, 4, 7, 8, 31, 32, 77, (1 << 20) + 45])
def test_the_runtime_sums_a_tensor_of_any_length_as_the_exporter_does(tmp_path, length):
    b, w = Builder(), np.random.default_rng(length).integers(0, 256, length, np.uint8)
    b.output(b.input("w", dtype="uint8") + b.input("x", (1,), "uint8"))
    b.build("sequential", params={"w": w}).save(tmp_path)
    np.testing.assert_array_equal(GraphExecutor(tmp_path)(np.zeros(1, np.uint8))[0], w)


def test_a_changed_list_of_entries_is_refused(copy):
    swap(MANIFEST, b'"by_name_only": false', b'"by_name_only": true')(copy)
    with pytest.raises(FormatError, match="was changed after the export"):
        GraphExecutor(copy)


def test_what_is_no_export_is_never_replaced(affine, tmp_path):
    (tmp_path / MANIFEST).write_text('{"name": "a web app"}')
    for path in (tmp_path, tmp_path / MANIFEST):
        with pytest.raises(FormatError, match="neither empty nor an exported model"):
            affine.export(path, "openmp")
    with pytest.raises(FormatError, match="cannot write"):
        affine.export(tmp_path / MANIFEST / "model", "openmp")
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"name": "a web app"}']


REWRITE = """
import os, resource, shutil, signal, sys
from pathlib import Path
from docc.exporter import write_folder
from docc.runtime import GraphExecutor
from docc.runtime.manifest import Bundle

folder, path = map(Path, sys.argv[1:])
bundle, params = Bundle.read(folder), GraphExecutor(folder).params
{fault}
write_folder(path, bundle, {{name: 2 * value for name, value in params.items()}})
"""


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("shutil.copymode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", 1),
    ],
)
def test_a_kill_or_a_failed_write_leaves_the_old_folder_or_none(copy, affine, fault, status):
    for path in (copy, copy.with_name("new")):
        command = [sys.executable, "-c", REWRITE.format(fault=fault), copy, path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status
        assert status < 0 or "FormatError: cannot write" in done.stderr
    assert not copy.with_name("new").exists()
    assert GraphExecutor(copy)(*affine.inputs())[0][0, 0] == 9.5
