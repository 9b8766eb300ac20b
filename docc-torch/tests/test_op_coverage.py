"""Which operators are native: Core ATen, OpInfo, ModuleInfo, and those that these leave out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from docc.pytorch.lowerings import decompositions
from docc.pytorch.lowerings.table import TABLE

WITHOUT_LOWERING = {
    "training": "convolution_backward avg_pool2d_backward _adaptive_avg_pool2d_backward "
    "max_pool2d_with_indices_backward",
    "PyTorch's generator draws the numbers": "rand randn randperm",
    "complex numbers have a table of their own": "_fft_r2c _fft_c2r",
    "the shape depends on data": "nonzero",
    "Dynamo breaks the graph": "resize_",
    "the importer reads the number": "sym_size sym_stride sym_numel sym_storage_offset "
    "_local_scalar_dense",
    "tracing gives another overload": "atan2.out upsample_bilinear2d.vec upsample_nearest2d.vec "
    "_native_batch_norm_legit.default",
}


def core_overloads():
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("aten::"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def test_all_of_core_aten_is_lowered_but_for_the_named_exceptions():
    excused = {f"aten.{name}" for names in WITHOUT_LOWERING.values() for name in names.split()}
    core = list(core_overloads())
    known = {*TABLE, *decompositions()}
    missing = [op for op in core if op not in known and not op._can_decompose()]
    assert len(core) > 180
    assert [op for op in missing if excused.isdisjoint({str(op), str(op.overloadpacket)})] == []
    assert excused.isdisjoint(map(str, TABLE))


def test_composites_that_tracing_would_keep_whole_are_decomposed():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    whole = {
        op
        for op in torch.export.default_decompositions().keys()  # noqa: SIM118
        if op.namespace == "aten" and op._can_decompose()
        if any(has_kernel(op.name(), device) for device in ("CPU", "CUDA"))
    }
    assert whole and whole - TABLE.keys() - decompositions().keys() == set()


def run_script(name, *arguments, status=0):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_a_slice_of_opinfo():
    lines = run_script("opinfo_sweep.py", "--slice", "30", "--limit", "5")
    assert sum(line.startswith("native") for line in lines) >= 15


def test_a_slice_of_moduleinfo():
    lines = run_script("moduleinfo_sweep.py", "--slice", "15", "--limit", "3")
    assert sum(line.startswith("native") for line in lines) >= 12


def test_the_operators_that_the_manual_calls_native_still_are():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text("utf-8")
    version = re.search(r"PyTorch (\d+\.\d+)", page)[1]
    if not torch.__version__.startswith(f"{version}."):
        pytest.skip(f"needs torch {version}, whose samples the page describes")
    (line,) = run_script("native_operators.py", "--limit", "3")
    assert int(line.split()[0]) == sum("` |" in x and "| native |" in x for x in page.splitlines())


def test_a_lost_operator_is_noticed(tmp_path):
    rows = [
        "operator | float32 | left",
        "- | - | -",
        "`abs` | native | ",
        "`linalg.pinv` | native | ",
    ]
    page = tmp_path / "page.md"
    page.write_text("\n## Operators\n" + "".join(f"| {row} |\n" for row in rows))
    lost, total = run_script("native_operators.py", "--page", page, "--limit", "1", status=1)
    assert lost.startswith("LOST linalg.pinv: aten.linalg_pinv") and total.startswith("1 of 2 ")


def test_core_operators_that_arrive_in_another_form(compiled):
    def function(x, mean, variance):
        return (
            torch.atan2(x, x + 1, out=torch.empty_like(x)),
            torch.native_dropout(x, 0.5, False),
            F.batch_norm(x, mean, variance, training=True, momentum=0.25),
            F.fold(x.flatten(2), (5, 5), 2),
            torch.cdist(x, x.flip(0), p=1),
            F.pdist(x.view(-1, 4)),
        )

    x, statistics = torch.randn(2, 4, 4, 4), torch.rand(2, 4)
    ours, theirs = ([row.clone() for row in statistics] for _ in range(2))
    torch.testing.assert_close(compiled(function)(x, *ours), function(x, *theirs))
    torch.testing.assert_close(ours, theirs)


def test_a_convolution_stays_native_when_its_stride_is_an_argument(compiled):
    function = compiled(lambda x, w, n: F.conv1d(x, w, stride=n, padding=n + 1), dynamic=True)
    for length, stride in [(20, 2), (31, 2), (20, 3)]:
        function.check(torch.randn(2, 6, length), torch.randn(7, 6, 4), stride)
    assert len(function.graphs) == 2


def test_embedding_bags(compiled):
    def function(table, indices, starts, weights):
        return (
            [F.embedding_bag(indices, table, starts, mode=m) for m in ("sum", "mean", "max")],
            F.embedding_bag(indices, table, starts, mode="mean", padding_idx=2),
            F.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=weights),
            F.embedding_bag(indices, table, starts, include_last_offset=True),
        )

    table = torch.randn(5, 3)
    table[1, 0] = torch.nan
    indices, starts = torch.tensor([1, 0, 2, 2, 4, 1, 3]), torch.tensor([0, 2, 2, 4, 7])
    compiled(function).check(table, indices, starts, torch.randn(7))


def test_searching_many_edges(compiled):
    edges = torch.randint(500, (1000,)).sort().values.float()
    values = torch.tensor([-1, 0, 7, 250.5, 499, 600, torch.nan, torch.inf])
    function = compiled(lambda e, v: [torch.bucketize(v, e, right=r) for r in (False, True)])
    function.check(edges, values)


def test_special_functions_over_their_whole_range(compiled):
    def function(p, x):
        inverses = torch.special.ndtri(p), torch.special.ndtri(1 - p), p.erfinv(), (p - 1).erfinv()
        return *inverses, x.digamma(), (-x).digamma(), torch.special.erfcx(x)

    tiny = torch.logspace(-300, 0, 200, dtype=torch.float64)
    p = torch.cat([tiny, torch.linspace(-0.1, 1.1, 97).double(), tiny[:1] * 0])
    x = torch.cat([torch.logspace(-3, 3, 100).double(), tiny[:1] * 0])
    compiled(function).check(p, x, rtol=1e-10, atol=0)


def test_bessel_functions_and_zeta_over_their_whole_range(compiled):
    def function(x):
        names = "i0", "i0e", "i1", "i1e", "modified_bessel_k0", "scaled_modified_bessel_k1"
        sums = torch.special.zeta(x[:99, None] + 1, x), x.polygamma(2), (-x / 3).polygamma(3)
        return *(getattr(torch.special, name)(x) for name in names), *sums

    compiled(function).check(torch.logspace(-3, 2.8, 150).double(), rtol=1e-10, atol=0)


def test_logcumsumexp_at_any_length_and_range(compiled):
    function = compiled(lambda x: x.logcumsumexp(1), dynamic=True)
    for length in (5, 8, 9, 1000):
        x = torch.randn(4, length) * torch.tensor([[1], [1e4], [1], [1]])
        x[2, :3], x[3, 2:4] = -torch.inf, torch.inf
        function.check(x)


def test_exponents_at_the_ends_of_their_range(compiled):
    x = torch.tensor([5e-324, -1e-310, 0.75, -1, 1.7e308, 0, torch.inf], dtype=torch.float64)
    compiled(lambda x: (x.frexp(), x.float().frexp())).check(x, rtol=0, atol=0)
    assert torch.equal(compiled(lambda x: torch.ldexp(*x.frexp()))(x[2:4]), x[2:4])


def randomised(module):
    for parameter in module.parameters():
        parameter.normal_(std=0.3)
    return module.eval()


def test_multi_head_attention(compiled):
    weights = list(randomised(torch.nn.MultiheadAttention(16, 2)).parameters())

    def function(x, padding, mask):
        def attend(*options):
            return torch._native_multi_head_attention(x, x, x, 16, 2, *weights, *options)

        return (
            attend(None, False)[0],
            attend(padding, False, True, 1)[0],
            attend(padding, True, True, 1),
            attend(mask, True, False, 0),
        )

    # The batch is as long as the sequence, so that only its type tells what a mask means.
    padding = torch.arange(4) >= torch.tensor([[4], [2], [1], [0]])
    compiled(function).check(torch.randn(4, 4, 16), padding, torch.ones(4, 4).triu(1).bool())


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_transformer_encoder_layer(compiled, activation, norm_first):
    layer = torch.nn.TransformerEncoderLayer(
        16, 2, 32, activation=activation, norm_first=norm_first, batch_first=True
    )
    layer = randomised(layer)
    function = compiled(lambda x, padding: (layer(x), layer(x, src_key_padding_mask=padding)))
    function.check(torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]]))
