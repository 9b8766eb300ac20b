"""Calls that repeat are traced once. The result is what tracing the whole graph gives."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from docc.pytorch.capture import decomposing, repeats, tracing


@pytest.fixture
def whole(monkeypatch):
    """Grows by one with each graph that goes through AOT autograd."""
    calls, decompose = [], decomposing.decompose
    monkeypatch.setattr(
        decomposing, "decompose", lambda *args: (calls.append(1), decompose(*args))[1]
    )
    return calls


def repeated(layer):
    def model(x, y):
        for _ in range(5):
            x, y = layer(x, y), x
        return x

    return model


def in_place(x, y):
    z = x * 0.5
    same = z.contiguous()
    z += y
    z[1] = torch.tensor([1.0, 2.0, 3.0, 4.0])
    return same.relu_() - z[:1]


def through_a_view(x, y):
    z = x + y
    z[:2].mul_(2)
    return z


def under_a_view(x, y):
    z = x + y
    view = z[:1]
    z.mul_(2)
    return z + view


def with_autocast(x, y):
    with torch.autocast("cpu"):
        product = x @ torch.eye(4)
    return product.float() * 0 + y @ torch.eye(4)


APART = {
    "operands that are one": lambda x, y: (x - x) + (x - y) - (y - x),
    "literals": lambda x, y: x.copysign(0.0) + x.copysign(-0.0) * y,
    "layouts": lambda x, y: x.reshape(-1, 4) + y.t().contiguous().t().reshape(-1).view(-1, 4),
    "several results": lambda x, y: torch.cat(x.split([1, 3], 1)[::-1], 1) + y.max(0)[0],
    "sizes": lambda x, y: F.softmax(x.view(x.numel() // 2, 2), 0).view(y.shape) * y.shape[0],
    "writes": in_place,
}
WHOLE = {
    "a write through a view": through_a_view,
    "a write under a view": under_a_view,
    "a write to an input": lambda x, y: x.add_(y) * 1,
    "a view of an input": lambda x, y: x[:],
    "a setting": with_autocast,
}


@pytest.mark.parametrize("name", [*APART, *WHOLE])
def test_repeated_calls_mean_what_they_do_in_eager_mode(compiled, whole, name):
    function = compiled(repeated({**APART, **WHOLE}[name]))
    for rows in (6, 7) if name in ("sizes", "writes") else (6,):
        given = torch.randn(rows, 4), torch.randn(rows, 4)
        copies = [x.clone() for x in given]
        for x in given if name in ("sizes", "writes") else ():
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close((function(*given), given), (function.eager(*copies), copies))
    assert (len(function.graphs), len(whole)) == (1, name in WHOLE)


def test_layers_give_the_graph_that_aot_autograd_gives(compiled, whole, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16)
    model, x = torch.nn.TransformerEncoder(layer, 4, None, False).eval(), torch.randn(5, 2, 8)
    (apart := compiled(model)).check(x)
    assert not whole
    torch.compiler.reset()
    monkeypatch.setattr(tracing, "_shelf_for", lambda *_: None)
    (together := compiled(model)).check(x)
    assert whole and together.graphs[0]["cache_hit"]
    assert together.graphs[0]["sdfg"] == apart.graphs[0]["sdfg"]


def test_a_write_to_a_copy_spares_what_it_was_decomposed_into(compiled, monkeypatch):
    table = repeats.decompositions() | {torch.ops.aten.rad2deg.default: lambda x: x}
    for module in (repeats, decomposing):
        monkeypatch.setattr(module, "decompositions", lambda: table)

    def layer(x, _):
        same = (y := x * 1).rad2deg()
        same += y
        return same - y

    assert compiled(repeated(layer))(torch.ones(2), torch.ones(2)).tolist() == [1, 1]


def test_a_write_to_overlapping_windows_is_refused(compiled):
    def layer(x, y):
        windows = (x + y).unfold(0, 4, 2)
        windows[0] = 0
        return windows[1:].flatten()

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="internal overlap"):
        compiled(repeated(layer))(torch.ones(8), torch.ones(8))


def test_a_repeated_fallback_runs_in_pytorch(compiled):
    function = compiled(repeated(lambda x, y: torch.linalg.eigvalsh(x) + y), fallback="warn")
    with pytest.warns(Warning, match="eigh"):
        function.check(torch.randn(4, 4), torch.randn(4, 4))


def test_later_graphs_learn_which_sizes_are_symbolic(compiled, whole):
    first, second = compiled(repeated(torch.add), dynamic=True), compiled(lambda x: x.cos())
    results = [first(torch.randn(size), torch.randn(size)) for size in (4, 5, 6)]
    assert not whole
    for result in results:
        second.check(result)
    assert len(second.graphs) == 1


def test_pytorch_still_decomposes_in_a_process_that_has_traced_repeats(tmp_path):
    script = """
import torch
model, x = torch.nn.Sequential(*[torch.nn.Upsample(4)] * 8), torch.randn(1, 2, 3, 3)
assert torch.equal(torch.compile(model, backend="docc")(x), model(x))
table = torch._decomp.get_decompositions([torch.ops.aten._upsample_nearest_exact1d])
program = torch.export.export(model, (x,)).run_decompositions(table)
assert torch.equal(program.module()(x), model(x))
"""
    cold = os.environ | {"DOCC_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=cold)
