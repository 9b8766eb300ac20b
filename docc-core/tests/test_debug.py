import io
import json
import re
import threading
import time

import pytest

from docc.compiler import compile_sdfg, progress
from docc.compiler.formats import as_dot, as_json
from docc.errors import OptionError
from docc.plugins import find_target
from docc.sdfg import Branch, Field, Graph, Origin, Role
from docc.sdfg.dtypes import boolean, float32
from docc.sdfg.symbolic import Symbol


def _doubling(name="double", size=4, operator="mul"):
    graph = Graph(name, [size] if isinstance(size, Symbol) else [])
    graph.origin = (Origin(operator, "block"),)
    x = graph.declare(float32, [size], Role.INPUT)
    graph.store(Field.of([size], lambda i: x.at(i) * 2), Role.OUTPUT)
    return graph.finish()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "docc-dump"


def test_dump_writes_each_stage_even_from_the_cache(folder, monkeypatch, caplog):
    sdfg, target = _doubling("../up"), find_target("sequential")
    compile_sdfg(sdfg, target)
    assert not folder.exists()
    monkeypatch.setenv("DOCC_DEBUG", "Dump, verify")
    assert compile_sdfg(sdfg, target).cache_hit
    (dump,) = folder.iterdir()
    assert str(dump) in caplog.text
    stages = [sorted(f.stem for f in dump.glob(f"[0-9]*.{x}")) for x in ("txt", "json", "dot")]
    assert stages[0] == stages[1] == stages[2]
    assert stages[0][:2] == ["00-imported", "01-remove_dead_nodes"]
    assert (dump / "00-imported.txt").read_text() == f"{sdfg!r}\n"
    (node,) = json.loads((dump / f"{stages[0][-1]}.json").read_text())["nodes"]
    assert (node["reads"], node["origin"][0]["module"]) == (["x0"], "block")
    assert "//   out[i0] = (in1[i0] * 2.0)" in (dump / "source.c").read_text()


def test_mistakes_in_the_variable_are_named(folder, monkeypatch):
    monkeypatch.setenv("DOCC_DEBUG", "dmup")
    with pytest.raises(OptionError, match=r"'dmup'.*check, dump, verify"):
        compile_sdfg(_doubling(), find_target("sequential"))
    monkeypatch.setenv("DOCC_DEBUG", "dump")
    folder.write_text("in the way")
    with pytest.raises(OptionError, match=r"cannot write to .*docc-dump"):
        compile_sdfg(_doubling(), find_target("sequential"))


def test_json_spells_symbolic_sizes():
    described = as_json(_doubling(size=Symbol("n", 1, 100, 1, 8)))
    assert described["containers"]["x0"] == {
        "role": "input",
        "dtype": "float32",
        "shape": ["n"],
        "strides": [1],
    }


def test_dot_quotes_names_and_joins_nested_graphs():
    graph = Graph("outer")
    flag, x = graph.declare(boolean, [], Role.INPUT), graph.declare(float32, [4], Role.INPUT)
    y = graph.declare(float32, [4], Role.OUTPUT)
    inner = _doubling(operator='a"] -> b [\\'), _doubling()
    graph.add(Branch((flag.name, x.name), (y.name,), *inner))
    bare = re.sub(r'"(\\.|[^"\\])*"', "TEXT", as_dot(graph.finish()))
    edges = set(re.findall(r"(\w+) -> (\w+)", bare))
    assert '"' not in bare and len(edges) == 3 + 2 * 4
    assert {name for edge in edges for name in edge} == set(re.findall(r"(\w+) \[label", bare))
    assert {("g_c1", "g_n0_1_c0"), ("g_n0_1_c1", "g_c2")} <= edges


class _Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


def _drawers():
    return [thread for thread in threading.enumerate() if thread.name == "docc progress"]


def test_progress_shows_on_a_terminal_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr("sys.stderr", screen := _Stream(True))
    outer, inner = progress.progress("compiling f", "tracing"), progress.progress("inner", "")
    with pytest.raises(KeyboardInterrupt), outer, inner:
        progress.stage("linking")
        (drawer,) = _drawers()
        while "linking" not in screen.getvalue() and drawer.is_alive():
            time.sleep(0.01)
        raise KeyboardInterrupt
    *shown, blank, end = screen.getvalue().split("\r")
    assert re.fullmatch(r"docc: compiling f, \d+ s: linking *", shown[-1])
    assert (blank.strip(), end, _drawers()) == ("", "", [])


def test_progress_is_quiet_elsewhere_and_when_brief(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr("sys.stderr", pipe := _Stream(False))
    with progress.progress("compiling f", "tracing"):
        for drawer in _drawers():
            drawer.join()
    monkeypatch.setattr(progress, "_PATIENCE", 3600)
    monkeypatch.setattr("sys.stderr", screen := _Stream(True))
    with progress.progress("compiling f", "tracing"):
        pass
    assert pipe.getvalue() == screen.getvalue() == ""
