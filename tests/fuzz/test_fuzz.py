"""A slice of the fuzzer, and proof that it notices wrong code."""

import pytest
import torch

from docc.passes import pipeline
from docc.sdfg.nodes import Map
from docc.sdfg.scalar import Op
from docc.sdfg.terms import rewrite
from docc_target_openmp import build

from .batch import Setting
from .campaign import GPUS, Campaign, programs_of, setting_of
from .programs import Feed, Input, Program, Step


@pytest.fixture(autouse=True)
def _private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("number", [0, 2, 3, 5, 10, 21])
def test_random_programs(number, need):
    if (setting := setting_of(number)).target in GPUS:
        need("g++", target=setting.target)
    failures = Campaign().failures(programs_of(number), setting)
    assert not failures, "\n".join(failures)


def chain(*sources):
    x = Input("v0", (5, 33), torch.float32, (0, 1), constant=False, seed=1)
    steps = tuple(Step(f"v{n}", source, "arithmetic") for n, source in enumerate(sources, 1))
    return Program(0, (x,), steps, (steps[-1].name,), (Feed(-1), Feed(-1, special=True)))


def test_a_pass_that_is_slightly_wrong_is_named_and_its_program_shrunk(monkeypatch):
    def rule(term, visit):
        return term * 1.0001 if isinstance(term, Op) and term.name == "tanh" else None

    def spoil(sdfg):
        return sdfg.with_body(
            node.rewritten(lambda term: rewrite(term, rule)) if isinstance(node, Map) else node
            for node in sdfg.body
        )

    monkeypatch.setattr(pipeline, "fuse_reductions", spoil)
    (report,) = Campaign().failures([chain("v0 * 2", "v1.tanh()", "v2 + v0")], Setting())
    assert "after spoil" in report
    assert [line for line in report.splitlines() if " = " in line] == ["v2 = v1.tanh()"]


def test_wrong_native_code_is_noticed(monkeypatch):
    printed = build.print_function
    monkeypatch.setattr(build, "print_function", lambda *what: printed(*what).replace("sin", "tan"))
    (report,) = Campaign().failures([chain("(v0 / 50).sin()")], Setting())
    assert "native code" in report
