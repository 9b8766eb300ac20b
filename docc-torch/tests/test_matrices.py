"""`torch.linalg` on small matrices."""

import pytest
import torch
from torch import linalg

from docc.errors import DoccPerformanceWarning


def test_a_batch_of_any_size(compiled):
    def function(a, b):
        lower, failure = linalg.cholesky_ex(a @ a.mT + torch.eye(3))
        solved = linalg.solve_triangular(lower, b, upper=False), linalg.solve_ex(a, b[:, 0])
        return failure, *solved, linalg.inv_ex(a), linalg.slogdet(a), linalg.qr(a), a.matrix_exp()

    function, b = compiled(function), torch.randn(3, 2).double()
    for count in (5, 37):
        a = 3 * torch.randn(count, 3, 3).double()
        torch._dynamo.mark_dynamic(a, 0)
        function.check(a, b, rtol=1e-9, atol=1e-9)
    assert len(function.graphs) == 1


def test_failures_are_numbered_as_by_lapack(compiled):
    def function(a):
        return linalg.lu_factor_ex(a), linalg.cholesky_ex(a).info, linalg.det(a), linalg.slogdet(a)

    rows = [[0, 0, 0, 0], [1, 2, 2, 4], [0, 1, 1, 0], [1, 2, 2, 1], [2, 1, 1, 2], [0, 1, 0, 1]]
    compiled(function).check(torch.tensor(rows).view(-1, 2, 2).float())


def test_a_large_matrix_is_left_to_lapack(compiled):
    with pytest.warns(DoccPerformanceWarning, match="must be static and at most"):
        compiled(lambda a: linalg.det(a + 1), fallback="warn").check(torch.randn(17, 17))


def test_an_export_fails_where_pytorch_raises(exported):
    class Solver(torch.nn.Module):
        def forward(self, a):
            return [linalg.inv(a), linalg.solve(a, a[..., 0]), linalg.cholesky(a @ a.mT)]

    a, shapes = torch.randn(5, 3, 3) + 4 * torch.eye(3), ({0: torch.export.Dim.DYNAMIC},)
    run = exported(Solver(), a, dynamic_shapes=shapes)
    torch.testing.assert_close(run(a[:2]), Solver()(a[:2]))
    with pytest.raises(IndexError):
        run(torch.ones(2, 3, 3))
