"""The importer on graphs from `torch.export`, run by the interpreter."""

import pytest
import torch

from docc.errors import UnsupportedError
from docc.pytorch.lowerings import decompositions
from docc.pytorch.lowerings.table import TABLE
from docc.pytorch.reference import interpreting_backend, run_interpreted
from docc.pytorch.translate.importer import import_graph
from docc.sdfg import Role


class Model(torch.nn.Linear):
    def __init__(self, finish):
        super().__init__(4, 3)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x), x)


def exported(model):
    batch = torch.export.Dim("batch", min=2, max=50)
    program = torch.export.export(model, (torch.randn(5, 4),), dynamic_shapes=[{0: batch}])
    table = {**torch.export.default_decompositions(), **decompositions()}
    table = {op: way for op, way in table.items() if op not in TABLE}
    return program.run_decompositions(table).graph_module


def test_a_standalone_graph_leaves_nothing_to_python():
    model = Model(lambda y, x: (y.t(), y[:, 1:], x, y.double() / len(x.t())))
    imported = import_graph(exported(model), "model", parameters={0, 1}, standalone=True)
    assert [c.role for c in imported.sdfg.inputs] == [Role.PARAMETER, Role.PARAMETER, Role.INPUT]
    assert [symbol.span for symbol in imported.sdfg.symbols] == [(2, 50)]
    assert len(imported.sdfg.outputs) == 4 and not imported.host.epilogue.steps

    x = torch.randn(9, 4)
    outputs = run_interpreted(imported, [model.weight, model.bias, x])
    torch.testing.assert_close(outputs, list(model(x)))
    assert all(output.is_contiguous() for output in outputs)


def test_a_standalone_graph_refuses_fallbacks_by_name():
    graph = exported(Model(lambda y, x: torch.special.airy_ai(y) + torch.rand(3)))
    with pytest.raises(UnsupportedError, match=r"need PyTorch.*airy_ai.*rand"):
        import_graph(graph, standalone=True)


def test_a_standalone_graph_returns_only_tensors():
    with pytest.raises(UnsupportedError, match="output 1 is no tensor"):
        import_graph(exported(Model(lambda y, x: (y, x.shape[0]))), standalone=True)


def test_nodes_name_their_operators():
    body = import_graph(exported(Model(lambda y, x: y.tanh()))).sdfg.body
    assert "aten.tanh.default" in [origin.operator for node in body for origin in node.origin]


def test_the_interpreter_as_a_backend():
    model = Model(lambda y, x: (torch.special.airy_ai(y).t() + 1, y.bfloat16()))
    x = torch.randn(5, 4)
    actual = torch.compile(model, backend=interpreting_backend, dynamic=True)(x)
    torch.testing.assert_close(actual, model(x))
