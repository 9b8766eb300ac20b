import itertools
import random
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from docc.compiler import Options
from docc.compiler.driver import compile_for_report
from docc.plugins import find_target
from docc.report import Array, Floor, GraphRecord, Kernel, Report, drawing, words, work
from docc.sdfg import Field, Graph, Origin, Role
from docc.sdfg.dtypes import float32, int64
from docc.sdfg.operations import Attention, Conv, Matmul
from docc.sdfg.scalar import fresh_axes, lookup, reduce

HOSTILE = '</script><img src=x onerror="alert(1)">&amp;\x1b[2J'


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def _inputs(graph, *shapes):
    return [graph.declare(float32, shape, Role.INPUT).field for shape in shapes]


def test_work_counts_what_is_broadcast_once():
    graph = Graph("g")
    x, scale = _inputs(graph, (6, 10), (10,))
    graph.store(Field.of((6, 10), lambda i, j: x.at(i, j) + scale.at(j) * 2), Role.OUTPUT)
    sdfg = graph.finish()
    (node,) = sdfg.body
    assert work.flops(node) == 60 + 10
    assert sorted(work.traffic(node, sdfg, {}).values()) == [40, 240, 240]
    assert work.algorithm(node) == "elementwise"


def test_work_of_a_reduction_and_of_a_gather():
    graph = Graph("g")
    (table,) = _inputs(graph, (1000, 8))
    ids = graph.declare(int64, (3,), Role.INPUT)
    (k,) = fresh_axes([8])
    graph.store(Field.of([1000], lambda i: reduce("add", [k], table.at(i, k))), Role.OUTPUT)
    graph.store(Field.of((3, 8), lambda i, j: table.at(lookup(ids.at(i), 1000), j)), Role.OUTPUT)
    sdfg = graph.finish()
    total, gather = sdfg.body
    assert (work.algorithm(total), work.flops(total)) == ("reduction: sum", 8000)
    assert (work.algorithm(gather), work.flops(gather)) == ("gather", 0)
    assert sorted(work.traffic(gather, sdfg, {}).values()) == [24, 96, 96]


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (5, 5), (3, 7), (7, 3)])
def test_causal_attention_counts_only_the_visible_keys(queries, keys):
    operands = _inputs(Graph("g"), (2, queries, 4), (2, keys, 4), (2, keys, 6))
    visible = sum(j <= i for i in range(queries) for j in range(keys))
    assert Attention(1, True).products((2, queries, 6), *operands) == 2 * visible * 10
    assert Attention(1, False).products((2, queries, 6), *operands) == 2 * queries * keys * 10


@pytest.mark.parametrize("math", ["strict", "fast"])
def test_a_plan_leaves_its_name_and_its_own_arithmetic(math):
    graph, shape = Graph("g"), (1, 64, 32, 32)
    (image,) = _inputs(graph, shape)
    weight = graph.declare(float32, (64, 64, 3, 3), Role.PARAMETER).field
    conv = Conv((1, 1), (1, 1), (1, 1), 1)
    graph.store(graph.call(conv, [image, weight], shape, float32), Role.OUTPUT)
    _, lowered = compile_for_report(graph.finish(), find_target("sequential"), Options(math))
    node = lowered.module.steps[-1].node
    direct = 2 * 64 * 32 * 32 * 64 * 9
    expected = {"conv: winograd 4": direct // 4, "conv: winograd 2": direct * 4 // 9}
    assert node.plan.startswith("conv: direct" if math == "strict" else "conv: winograd")
    assert work.flops(node) == expected.get(node.plan, direct)


def test_a_copy_for_a_plan_is_not_blamed_on_the_kernel_that_absorbs_it():
    graph = Graph("g")
    a, b, c = _inputs(graph, (8, 8), (8, 8), (8, 8))
    graph.origin = (Origin("mm", "first"),)
    product = graph.call(Matmul(), [a, b], (8, 8), float32)
    graph.origin = (Origin("mm", "second"),)
    graph.store(graph.call(Matmul(), [c, product], (8, 8), float32), Role.OUTPUT)
    _, lowered = compile_for_report(graph.finish(), find_target("sequential"), Options())
    products = [step.node for step in lowered.module.steps if work.flops(step.node)]
    assert [[o.module for o in node.origin] for node in products] == [["first"], ["second"]]


def _array(name):
    return Array(name, "float32", (2, 3), "row-major")


def _kernel(reads=("x",), writes=("y",), modules=("m",), **changes):
    origins = tuple(Origin("aten.add.Tensor", module, "/src/model.py", 7) for module in modules)
    reads, writes = tuple(map(_array, reads)), tuple(map(_array, writes))
    facts = origins, reads, writes, 2e-3, 100, 48, Floor(1e-3, 5e-4), "map", "void f() {}", None
    return replace(Kernel("map_0", "elementwise", *facts), **changes)


def _graph(*kernels):
    return GraphRecord("graph 0", 1, kernels, (_array("x"),), (_array("y"),), 1000, 2000, 64)


class _Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def _report(text):
    origin = Origin(text, text, text, 1)
    kernel = _kernel(name=text, algorithm=text, origins=(origin,), listing=text, source=text)
    fallback = replace(kernel, name=text + "!", floor=None, fallback=text)
    graph = replace(_graph(kernel, fallback), name=text, calls=2, notes=(text,))
    return Report(text, 5e-3, (graph,), (text,))


def test_names_stay_text_in_the_page_and_in_the_terminal():
    hostile, plain = (_Parsed(_report(text).html()) for text in (HOSTILE, "plain"))
    assert [(t, set(a)) for t, a in hostile.tags] == [(t, set(a)) for t, a in plain.tags]
    assert HOSTILE in hostile.text
    assert "\x1b" not in repr(_report(HOSTILE))
    ((tag, frame),) = _Parsed(_report(HOSTILE)._repr_html_()).tags
    assert (tag, frame["srcdoc"]) == ("iframe", _report(HOSTILE).html())


def test_the_page_needs_no_other_file_and_every_link_has_its_target(tmp_path):
    _report("é名").save(tmp_path / "page.html")
    attributes = [a for _, a in _Parsed((tmp_path / "page.html").read_text("utf-8")).tags]
    assert not any({"src", "href"} & set(a) for a in attributes)
    links = {a["data-show"] for a in attributes if "data-show" in a}
    assert len(links) == 2 and links <= {a.get("id") for a in attributes}


def test_the_table():
    kernel = _kernel(modules=("block.conv", "block.norm"))
    assert repr(Report("Net", 0.003, (_graph(kernel),), ("a machine",))).splitlines() == [
        "Net: 3.00 ms a call; 2.00 ms in 1 kernel, with a floor of 1.00 ms.",
        "",
        "  #     time    floor    %  bound       algorithm    result        modules             line",  # noqa: E501
        "---  -------  -------  ---  ----------  -----------  ------------  ------------------  ----------",  # noqa: E501
        "  0  2.00 ms  1.00 ms   50  arithmetic  elementwise  float32[2,3]  block.{conv, norm}  model.py:7",  # noqa: E501
        "Memory: 1 kB of weights, 2 kB of packed copies, 64 B of workspace.",
        "",
        "a machine",
    ]


@pytest.mark.parametrize("graphs", [(), (_graph(),), (_graph(_kernel(seconds=0)),)])
def test_reports_of_nothing_still_show(graphs):
    report = Report("Net", 0, graphs, ())
    assert "Net" in repr(report) and "Net" in _Parsed(report.html()).text


def test_units_roll_over_where_rounding_does():
    times = [words.duration(x) for x in (0, 9.994e-4, 9.996e-4, 0.1234, 0.9996)]
    assert times == ["0.0 µs", "999 µs", "1.00 ms", "123 ms", "1.00 s"]
    assert [words.amount(x, "B") for x in (999, 999.6, 2.5e15)] == ["999 B", "1 kB", "2500 TB"]


def test_the_flame_chart_joins_neighbours_only():
    kernels = [_kernel(modules=[name], seconds=1) for name in ("a.x", "a.y", "", "a.y")]
    rows = [
        [(s.path[-1], s.start, s.seconds) for s in row] for row in drawing.module_spans(kernels)
    ]
    assert rows == [[("a", 0, 2), ("a", 3, 1)], [("x", 0, 1), ("y", 1, 1), ("y", 3, 1)]]


@pytest.mark.parametrize("seed", range(5))
def test_each_dependence_is_drawn_and_no_two_arrays_share_a_lane(seed):
    choose, names = random.Random(seed), ["x", *(f"t{n}" for n in range(19)), "y"]
    reads = [choose.sample(names[:n], min(n, 2)) for n in range(1, len(names))]
    kernels = [_kernel(each, [name]) for each, name in zip(reads, names[1:], strict=True)]
    picture = drawing.draw(_graph(*kernels))
    expected = {(names.index(name), n) for n, each in enumerate(reads, 1) for name in each}
    assert {(edge.source, edge.target) for edge in picture.edges} == expected | {(20, 21)}
    bent = [edge for edge in picture.edges if "Q" in edge.path]
    for a, b in itertools.combinations(bent, 2):
        if a.source != b.source and a.source < b.target and b.source < a.target:
            assert a.path.split("Q")[1].split()[0] != b.path.split("Q")[1].split()[0]
