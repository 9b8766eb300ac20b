"""What a user is told when the compiler or the target is missing or fails."""

import re

import pytest

from docc.compiler import compile_sdfg
from docc.errors import CompilerError, TargetError
from docc.plugins import default_target, find_target


def test_an_unknown_target_lists_the_installed_ones():
    with pytest.raises(TargetError, match=r"unknown target 'tpu'.*openmp.*docc-target-tpu"):
        find_target("tpu")


def test_the_names_of_the_cpu_targets():
    assert (default_target("cpu").name, find_target("none").name) == ("openmp", "sequential")


@pytest.mark.parametrize("arch", ["pentium-zero", "x; echo"])
def test_an_unknown_cpu_is_named(arch):
    with pytest.raises(TargetError, match=arch):
        find_target(f"openmp:{arch}")


def test_a_missing_compiler_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("DOCC_CC", raising=False)
    with pytest.raises(CompilerError, match=r"found none on PATH.*apt install clang"):
        find_target("openmp")
    monkeypatch.setenv("DOCC_CC", "nocc")
    with pytest.raises(CompilerError, match="DOCC_CC names 'nocc'"):
        find_target("openmp")


def test_a_failed_compilation_quotes_the_compiler_and_leaves_no_entry(program, monkeypatch):
    program.output(program.input(3) + 41)
    monkeypatch.setenv("DOCC_CC", "gcc -Ddocc_finish=1")
    for _ in range(2):
        with pytest.raises(CompilerError, match=r"(?s)compiler failed.*error.*DOCC_CC"):
            compile_sdfg(program.sdfg, find_target("openmp"))


def test_the_sequential_target_needs_no_openmp(program):
    program.output(program.input(70, 40) @ program.parameter(40, 50))
    program.target = find_target("sequential")
    program.check()
    assert b"libgomp" not in compile_sdfg(program.sdfg, program.target).library


def test_prepare_reads_no_sizes(program):
    program.output(program.input(program.symbol(5), 8) @ program.parameter(8, 8))
    source = compile_sdfg(program.sdfg, program.target).source
    preparing, running = (re.search(rf"(?s)void region_{n}\(.*?\n}}", source)[0] for n in (0, 1))
    assert ("docc_size" in running, "docc_size" in preparing) == (True, False)
