import pytest
import torch

import docc.pytorch
from docc.errors import GraphError
from docc.kernels import load_kernel
from docc.runtime import GraphExecutor

SOURCE = """\
void smooth(int rows, int n, const float in[rows][n], double rate, int layout,
            float out[rows][n - 1], _Bool rose[rows]) {
  for (int r = 0; r < rows; r++) {
    for (int i = 0; i < n - 1; i++) out[r][i] = in[r][i] + rate * in[r][i + 1] + layout + BIAS;
    rose[r] = in[r][n - 1] > in[r][0];
  }
}
"""


def reference(x, rate, shift):
    return x[..., :-1] + rate * x[..., 1:] + shift, x[..., -1] > x[..., 0]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("kernels") / "smooth.c").write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def smooth(file):
    return docc.pytorch.as_operator(load_kernel(file, "smooth", flags=["-DBIAS=0"]))


class Model(torch.nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.operator, self.linear = operator, torch.nn.Linear(4, 6)

    def forward(self, x):
        y, rose = self.operator(self.linear(x).transpose(0, 1), 0.5, x.shape[0])
        return y.relu(), ~rose


def test_in_eager_mode(smooth):
    x = torch.randn(5, 3, 2).permute(2, 1, 0)
    torch.testing.assert_close(smooth(x, rate=0.5, layout_=2), reference(x, 0.5, 2))
    torch.library.opcheck(smooth, (x, 0.5, 2), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(GraphError, match=r"smooth.c:1: 'in' holds float, .* but got float64"):
        smooth(x.double(), 0.5, 2)


def test_a_compiled_model_calls_it_without_python(smooth, compiled, monkeypatch):
    model = Model(smooth)
    run, model_in_pytorch = compiled(model, dynamic=True), Model(reference)
    model_in_pytorch.linear = model.linear
    monkeypatch.delattr("docc.kernels.Kernel.run")
    for batch in (2, 7):
        x = torch.randn(batch, 3, 4)
        torch.testing.assert_close(run(x), model_in_pytorch(x))
    assert len(run.graphs) == 1 and "native docc_smooth_" in run.graphs[0]["sdfg"]


def test_numbers_that_vary_and_a_branch(smooth, compiled):
    def function(x, rate):
        y = smooth(x, rate, 1)[0]
        return torch.cond(y.sum() > 0, lambda y: smooth(y, 2.0, 0)[0], lambda y: -y[:, 1:], [y])

    run = compiled(function)
    for rate in (0.5, 0.25, -9.0):
        run.check(torch.rand(2, 5) + 1, rate)


def test_explain_times_it_among_the_others(smooth, monkeypatch):
    for rate in ("peak", "bandwidth"):
        monkeypatch.setattr(f"docc.report.Machine.{rate}", lambda *_: 1e9)
    kernels = docc.pytorch.explain(Model(smooth), torch.randn(200, 3, 4), runs=1).kernels
    (own,) = (kernel for kernel in kernels if kernel.algorithm == "C kernel")
    assert own.seconds > 0 and "smooth(" in own.source and own.floor is None
    assert kernels[0].modules == ["linear"] and set(kernels[-1].reads) <= set(own.writes)


def test_an_export(smooth, tmp_path):
    model, shapes = Model(smooth), [{0: torch.export.Dim("batch")}]
    docc.pytorch.export(model, torch.randn(2, 3, 4), tmp_path, dynamic_shapes=shapes)
    x = torch.randn(5, 3, 4)
    results = map(torch.from_dlpack, GraphExecutor(tmp_path, "cpu")(x))
    torch.testing.assert_close(tuple(results), model(x))


def test_an_edited_kernel_is_another_operator(file, smooth, compiled):
    def load(bias):
        return docc.pytorch.as_operator(load_kernel(file, "smooth", flags=[f"-DBIAS={bias}"]))

    assert load(0) is smooth
    run, x = compiled(lambda operator, x: operator(x, 1.0, 0)[0]), torch.zeros(1, 2)
    assert [run(operator, x).item() for operator in (smooth, load(4))] == [0, 4]
