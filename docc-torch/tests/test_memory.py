"""Layouts, aliasing and mutation: all that a caller can observe besides values."""

import pytest
import torch
import torch.nn.functional as F

LAYOUTS = {
    "transposed": lambda: torch.randn(5, 3).t(),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "strided": lambda: torch.randn(6, 10)[::2, 1::3],
    "expanded": lambda: torch.randn(1, 5).expand(3, 5),
    "overlapping": lambda: torch.randn(9).unfold(0, 4, 2),
    "offset": lambda: torch.randn(40)[3:],
    "empty": lambda: torch.randn(3, 0),
    "no dimensions": lambda: torch.randn(()),
}


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout(compiled, layout, dynamic):
    function = compiled(lambda x: (x * 2 + 1, x.sum(-1), x.clone(), x.flatten() - 1), dynamic)
    function.check(LAYOUTS[layout]())


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_serves_every_storage_offset(compiled, dynamic):
    function = compiled(lambda x: (x.unfold(0, 3, 2) * 2, x[1:], x.view(2, 4).diagonal()), dynamic)
    whole = torch.randn(32)
    for start in (2, 5, 24):
        function.check(whole[start : start + 8])


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_counts_its_offset_from_the_start_of_the_storage(compiled, dynamic):
    whole = torch.arange(32.0)
    for view in (
        lambda x: x.as_strided((3,), (1,), 5) + 1,
        lambda x: torch.as_strided(x[1:], (3,), (1,), storage_offset=x.storage_offset() + 2) + 1,
    ):
        function = compiled(view, dynamic, fullgraph=False, fallback="warn")
        for start in (2, 4, 0):
            function.check(whole[start : start + 10])


def test_an_input_whose_memory_holds_the_negated_values(compiled):
    x = torch.randn(4, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    compiled(lambda x: (x + 1, x.t() * 2, x.clone(), x[1:])).check(x)


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
def test_conjugate_views(compiled):
    function = compiled(lambda z: (z.imag * 2, z.conj().imag + 1, z.conj()), fallback="warn")
    z = torch.randn(4, dtype=torch.complex64)
    function.check(z)
    function.check(z.conj())


OUTPUTS = {
    "permuted": lambda x: (x + 1).permute(2, 0, 3, 1),
    "sliced": lambda x: (x + 1)[:, 1:, ::2],
    "expanded": lambda x: x.sum(0).expand(4, -1, -1, -1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last) * 2,
    "convolved": lambda x: F.conv2d(x, x[:, :, :3, :3]),
    "pooled": lambda x: F.max_pool2d(x, 2),
    "resampled": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "normalised": lambda x: (F.layer_norm(x, x.shape[-1:]), x.softmax(1)),
    "padded": lambda x: F.pad(x, (1, 1)),
    "attended": lambda x: F.scaled_dot_product_attention(x, x, x),
    "joined": lambda x: (torch.cat([x, x], 1), torch.stack([x, x])),
}
if torch.__version__ >= "2.13":  # Earlier, tracing itself gets these strides wrong.
    OUTPUTS["reflected"] = lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_have_eagers_strides(compiled, memory_format):
    x = torch.randn(2, 3, 6, 8).to(memory_format=memory_format)
    compiled(lambda x: {name: make(x) for name, make in OUTPUTS.items()}).check(
        x, rtol=1e-4, atol=1e-4
    )


def test_outputs_that_view_an_input(compiled):
    x = torch.randn(4, 6)
    *views, copy = compiled(lambda x: (x, x.t(), x[1:, ::2], *x.chunk(2), x.clone())).check(x)
    assert all(shares_memory(view, x) for view in views)
    assert not shares_memory(copy, x)


def test_outputs_that_view_each_other(compiled):
    def function(x):
        y = x + 1
        return y, y[1], y.view(-1), *y.unbind(1), y.clone(), y * 1

    y, *views, copy, product = compiled(function).check(torch.randn(3, 2))
    assert all(shares_memory(view, y) for view in views)
    assert not any(shares_memory(*pair) for pair in [(copy, y), (product, y), (copy, product)])
    assert views[0].storage_offset() == 2


def test_outputs_outlive_the_next_call(compiled):
    function = compiled(lambda x: (x + 1, torch.tensor([1.0, 2.0]), torch.zeros(2)))
    first = function(torch.zeros(2))
    for output in first:
        output += 10
    second = function.check(torch.ones(2))
    assert not any(map(shares_memory, first, second))
    assert first[0].tolist() == [11, 11]


def add_in_place(a, b):
    return a.add_(b)


def write_a_slice(a, b):
    a[1:3] = b[:2] * 2
    return a.sum() + b


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def mutate_through_a_view(a, b):
    a.view(2, 2).t()[0].mul_(3)
    return a[::2], b + 1


@pytest.mark.parametrize("function", [add_in_place, write_a_slice, swap, mutate_through_a_view])
def test_mutated_inputs(compiled, function):
    expected, actual = torch.arange(10.0), torch.arange(10.0)
    results = compiled(function)(actual[1:5], actual[6:]), function(expected[1:5], expected[6:])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::docc.errors.DoccPerformanceWarning")
@pytest.mark.parametrize(
    ("context", "dynamic"),
    [(torch.no_grad, False), (torch.no_grad, True), (torch.inference_mode, False)],
)
def test_a_mutation_shows_through_whatever_overlaps(compiled, context, dynamic):
    def function(a, b):
        a.mul_(2)
        return b + 1, a[:2]

    # With symbolic offsets, nothing shows that the views lie inside their base.
    under_test = compiled(function, dynamic, fallback="warn" if dynamic else "error")
    # Apart, the same, overlapping, overlapping elsewhere, in a larger tensor, apart again.
    for size, a, b in [(12, 2, 8), (12, 2, 2), (12, 2, 4), (12, 5, 2), (14, 5, 2), (12, 7, 2)]:
        with context():
            expected, actual = torch.arange(float(size)), torch.arange(float(size))
            results = under_test(actual[a : a + 4], actual[b : b + 4])
            torch.testing.assert_close(results, function(expected[a : a + 4], expected[b : b + 4]))
        torch.testing.assert_close(actual, expected)


def test_a_mutated_input_is_returned_itself(compiled):
    x = torch.zeros(3)
    assert compiled(add_in_place)(x, torch.ones(3)) is x
    assert x._version > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(compiled, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    function, x = compiled(model, math="strict"), torch.randn(3, 8)
    with torch.autocast("cpu", dtype):
        assert function.check(x).dtype is dtype
    assert function.check(x).dtype is torch.float32
