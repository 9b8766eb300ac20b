"""Real builds that are interrupted, damaged, short of room, or made in odd places."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import types
from unittest import mock

import pytest

import docc.compiler
from docc.builder import Builder
from docc.compiler import Options, compile_sdfg, keys
from docc.compiler.cache import cache_folder
from docc.compiler.toolchain import Toolchain
from docc.errors import CompilerError, DoccPerformanceWarning, GraphError, OutOfMemoryError
from docc.plugins import find_target
from docc.plugins.registry import registry
from docc.sdfg import Graph
from docc.testing.harness import execute, random_inputs


@pytest.fixture
def program(program, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    program.output(program.input(3) + 41)
    return program


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch):
    """Makes DOCC_CC a script that does something first when its arguments match a pattern."""

    def wrap(pattern, action):
        script, real = tmp_path / "my cc", " ".join(Toolchain.find().command)
        script.write_text(f'#!/bin/sh\ncase "$*" in {pattern}) {action};; esac\nexec {real} "$@"\n')
        script.chmod(0o700)
        monkeypatch.setenv("DOCC_CC", str(script))

    return wrap


def assert_runs(program, compiled):
    (x,) = random_inputs(program.sdfg)
    assert execute(program.sdfg, compiled, [x])[0].tolist() == (x + 41).tolist()


def test_what_happens_to_the_cache_never_reaches_a_running_model(program):
    compiled = compile_sdfg(program.sdfg, program.target)
    assert_runs(program, compiled)
    (library,) = cache_folder().glob("*/library.so")
    os.truncate(library, 100)
    assert_runs(program, compiled)
    assert not compile_sdfg(program.sdfg, program.target).cache_hit

    unloaded = compile_sdfg(program.sdfg, program.target)
    shutil.rmtree(cache_folder())
    assert unloaded.cache_hit and "41" in unloaded.source
    assert_runs(program, unloaded)


def test_paths_with_spaces_quotes_and_accents(program, tmp_path, monkeypatch):
    odd = tmp_path / os.fsdecode('it\'s "dé jà"; $(x) %s, [a]* \\'.encode() + b"\xff")
    odd.mkdir()
    (odd / "cc").symlink_to(Toolchain.find().command[0])
    (odd / "docc_team.h").write_text("#error the current folder is no place for headers")
    monkeypatch.setenv("DOCC_CC", str(odd / "cc"))
    monkeypatch.setenv("DOCC_CACHE_DIR", "-cache")
    monkeypatch.chdir(odd)
    program.target = find_target("openmp")
    program.check()
    assert compile_sdfg(program.sdfg, program.target).cache_hit


def test_a_compiler_that_fills_the_disk_builds_elsewhere(program, wrap_compiler):
    complaint = f"ld: final link failed: {os.strerror(errno.ENOSPC)}"
    wrap_compiler("*-shared*/user-*", f"echo {complaint} >&2; exit 1")
    with pytest.warns(DoccPerformanceWarning, match="No space left"):
        assert_runs(program, compile_sdfg(program.sdfg, find_target("openmp")))
    assert not left_in_cache()


BUILD = """
import signal, subprocess, threading, time
from docc.builder import Builder
signal.signal(signal.SIGINT, signal.default_int_handler)
{before}
b = Builder()
b.output(b.sqrt(b.input("x", (3,))))
b.build("openmp")
"""

# A busy machine brings these about now and then. Here they happen every time.
MOMENTS = {
    "while waiting": "",
    "while starting": """
class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        time.sleep(0.5 * ("-o" in command))
subprocess.Popen = Popen
""",
    "without waking the main thread": """
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
""",
}


def left_in_cache():
    """Beside the runtime, which is whole once it is compiled and serves all later builds."""
    return [name for name in os.listdir(cache_folder()) if not re.fullmatch(r"object-\w+", name)]


@pytest.mark.parametrize("stage", ["*unit*.c*", "*-shared*"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_stops_the_compilers_and_their_children(
    moment, stage, wrap_compiler, program, tmp_path
):
    # The pipe ends when the last process that has opened it does.
    os.mkfifo(pipe := tmp_path / "pipe")
    wrap_compiler(stage, f"(echo; sleep 120; echo survived) > '{pipe}'")
    script = BUILD.format(before=MOMENTS[moment])
    python = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
    with pipe.open() as compilers:
        compilers.readline()
        python.send_signal(signal.SIGINT)
        assert python.communicate()[1].endswith("KeyboardInterrupt\n")
        assert not compilers.read().strip()
    assert not left_in_cache()


def test_one_failure_stops_the_other_compilers(program, wrap_compiler):
    wrap_compiler("*unit*.c*", 'case "$*" in *unit0.c*) exit 7;; esac; sleep 900; exit 1')
    with pytest.raises(CompilerError, match="status 7"):
        compile_sdfg(program.sdfg, find_target("openmp"))


def test_the_key_covers_graph_options_target_cpu_and_compiler(program, monkeypatch):
    class Asked(Exception):
        pass

    def ask(key, fill):
        raise Asked(key)

    def key(target="openmp", **options):
        with pytest.raises(Asked) as asked:
            compile_sdfg(program.sdfg, find_target(target), Options(**options))
        return str(asked.value)

    monkeypatch.setattr(docc.compiler.driver, "cached", ask)
    found = [key(), key(math="strict"), key(tune=True), key("sequential")]
    assert key() == found[0]
    # The same command, as it answers on a machine with another CPU or another release of it.
    macros = Toolchain.macros
    for change in ({"__ANOTHER_EXTENSION__": "1"}, {"__VERSION__": "99"}):
        monkeypatch.setattr(Toolchain, "macros", lambda *a, more=change: {**macros(*a), **more})
        found.append(key())
    monkeypatch.setenv("DOCC_CC", f"{Toolchain.find().command[0]} -O3")
    found.append(key())
    program.output(program.input(3) + 42)
    assert len({*found, key()}) == len(found) + 1


def test_the_key_covers_the_code_of_docc_and_of_plugins(tmp_path, monkeypatch):
    files = ["docc/runtime/memory.py", "acme/__init__.py", "acme/hooks/__init__.py", "acme/a.cu"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    plugin = types.ModuleType("acme.hooks")
    plugin.__file__ = str(tmp_path / files[2])
    monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
    monkeypatch.setattr(registry().manager, "get_plugins", lambda: {plugin})
    monkeypatch.setattr(keys, "_CORE", tmp_path / "docc")
    # Each digest is taken as by a process that has started after the last change.
    monkeypatch.setattr(keys, "_STARTED", float("inf"))
    monkeypatch.setattr(keys, "_CORE_AS_IMPORTED", mock.ANY)
    monkeypatch.setattr(keys, "_hashed", {})
    monkeypatch.setattr(keys, "_code_in", keys._code_in.__wrapped__)
    monkeypatch.setattr(keys, "_installation", keys._installation.__wrapped__)
    found = {keys.digest()}
    for name in files:
        (tmp_path / name).write_text("changed")
        found.add(keys.digest())
    (tmp_path / "acme/__pycache__").mkdir()
    (tmp_path / "acme/__pycache__/a.pyc").touch()
    assert len(found) == len(files) + 1 and keys.digest() in found


@pytest.mark.parametrize("size", [2**46, 2**50, 2**63 - 1, 2**70])
def test_a_failed_allocation_is_a_memory_error(size):
    with pytest.raises(OutOfMemoryError, match=f"cannot allocate {size} bytes"):
        compile_sdfg(Graph("empty").finish(), find_target("sequential")).load().allocate(size)


@pytest.mark.parametrize(("size", "error"), [(2**16, OutOfMemoryError), (2**22, GraphError)])
def test_fixed_sizes_that_overflow_are_refused_before_any_build(size, error):
    b = Builder()
    x = b.input("x", (size,))
    grid = b.reshape(x, (-1, 1, 1, 1)) * b.reshape(x, (-1, 1, 1)) * b.reshape(x, (-1, 1)) * x
    b.output(b.amax(b.cumsum(grid, 0)) if error is OutOfMemoryError else grid)
    with pytest.raises(error, match=r"\d{20}"):
        b.build("openmp")
