"""Every declared size runs, whichever way the model branches on it."""

import inspect
import io
import json
import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import docc.pytorch
from docc import cli
from docc.errors import InputError, UnsupportedError

SIDES = ({0: Dim("h", min=2, max=300), 1: Dim("w", min=2, max=300)},)


def special(x):
    h, w = x.shape
    if (h // 14) * (w // 14) == 49 and h == w:
        return x.sum(0)
    return x.amax(0) if h < w else x[int(len(x) * 0.75)]


@pytest.mark.parametrize(
    ("example", "shapes"), [((5, 9), SIDES), ((98, 98), ({0: Dim.AUTO, 1: Dim.DYNAMIC},))]
)
def test_each_branch_is_compiled(as_module, exported, caplog, example, shapes):
    model, x = as_module(special), torch.ones(example)
    run = exported(model, x, dynamic_shapes=shapes)
    fast = docc.pytorch.compile(model, x, shapes) if shapes is SIDES else lambda x: run(x)[0]
    for shape in ((98, 98), (111, 111), (112, 112), (98, 99), (99, 98), (2, 300), (300, 2)):
        x = torch.randn(shape)
        torch.testing.assert_close([*run(x), *run(x.numpy()), fast(x)], [special(x)] * 3)
    assert "docc" not in caplog.text and not globals().keys() & {"int", "len"}
    if shapes is SIDES:
        assert run.input_shapes == [("h", "w")]
        for call in (run, fast):
            with pytest.raises(InputError, match="h <= 300, but got h = 400"):
                call(torch.ones(400, 5))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(64, 64), nn.Buffer(torch.zeros(64))

    def forward(self, x):
        y = self.layer(x)
        if x.shape[0] > 4:
            self.total += y.sum(0)
        return y * torch.tensor([2.0 if x.shape[0] % 2 else 3.0])

    def peek(self, x):
        return self.total if x.shape[0] > 2 else -self.total


def test_paths_share_weights_and_state(exported, tmp_path, capsys):
    model, rows = Counter(), ({0: Dim("rows", min=2, max=9)},)
    entries = dict.fromkeys(("forward", "peek"), torch.ones(3, 64))
    run = exported(model, None, entries=entries, dynamic_shapes=dict.fromkeys(entries, rows))
    assert run.entry_names == ["forward", "peek"]
    assert sum(x.size == 64 * 64 for x in run.params.values()) == 1
    for count in range(2, 10):
        x = torch.randn(count, 64)
        torch.testing.assert_close(run(x), [model(x)])
        torch.testing.assert_close(run.entry("peek")(x), [model.peek(x)])
    manifest = json.loads((tmp_path / "model/manifest.json").read_text())
    assert [len(x["paths"]) for x in (manifest, *manifest["more_entries"])] == [4, 2]
    cli.main(["inspect", str(tmp_path / "model")])
    assert "path      " in capsys.readouterr().out


@pytest.mark.parametrize("calibrates", [False, True])
def test_paths_share_rounded_weights(as_module, exported, calibrates):
    layer, samples = nn.Linear(64, 64), [torch.randn(n, 64) for n in (3, 20, 30)]
    model = nn.Sequential(as_module(lambda x: x if x.shape[0] > 4 else -x), layer)
    options = {"quantize": "int8", "calibration": samples if calibrates else None}
    run = exported(model, samples[0], dynamic_shapes=({0: Dim("rows", min=2)},), **options)
    assert sum(x.size == 64 * 64 for x in run.params.values()) == 1
    for x in samples:
        assert (run(x)[0] - model(x)).norm() < 0.03 * model(x).norm()


def looping(x):
    return sum(x[row] for row in range(x.shape[0]))


def test_too_many_paths_are_refused_by_their_lines(as_module, exported):
    line = inspect.getsourcelines(looping)[1] + 1
    with pytest.raises(UnsupportedError, match=rf"(?s)8 paths.*rows == 4, .* at {__file__}:{line}"):
        exported(as_module(looping), torch.ones(4), dynamic_shapes=({0: Dim("rows", min=2)},))


@pytest.mark.parametrize(
    ("function", "warning"),
    [
        (looping, "one value: x.shape[0] = 6."),
        (lambda x: x + torch.ones(6), "one value: x.shape[0] = 6."),
        (lambda x: sum(x[n] for n in range(x.shape[0] // 2)), "one value: (x.shape[0]//2) = 3."),
    ],
)
def test_an_automatic_size_is_not_fixed_silently(as_module, exported, caplog, function, warning):
    exported(as_module(function), torch.ones(6), dynamic_shapes=({0: Dim.AUTO},))
    assert warning in caplog.text


def test_a_size_that_must_vary_and_cannot_is_an_error(exported):
    for dim in (Dim("columns"), Dim.DYNAMIC):
        with pytest.raises(Exception, match=r"specializ|static"):
            exported(nn.Linear(4, 3), torch.ones(2, 4), dynamic_shapes=({1: dim},))


def picky(x):
    if x.shape[0] > 20:
        return x + 1
    assert x.shape[0] % 4 == 0, "pad it"
    return x - 1 if x.shape[0] != 8 else x.sum()


def test_sizes_that_the_model_cannot_take_are_named(as_module, exported, caplog):
    run = exported(as_module(picky), torch.ones(30), dynamic_shapes=({0: Dim("n", min=2)},))
    assert "such as n = 19: pad it" in caplog.text
    assert "such as n = 8: the outputs differ" in caplog.text
    for x in map(torch.randn, (4, 12, 20, 21, 99)):
        torch.testing.assert_close(run(x), [picky(x)])
    for count in (8, 19):
        with pytest.raises(InputError, match=f"or those of another path, but got n = {count}"):
            run(torch.ones(count))


def test_a_path_that_needs_pytorch_is_left_out_only_if_nobody_named_its_size(
    as_module, exported, caplog
):
    model = as_module(lambda x: torch.poisson(x) if x.shape[0] > 9 else x + torch.rand(()) * 0)
    with pytest.raises(UnsupportedError, match="poisson"):
        exported(model, torch.ones(4), dynamic_shapes=({0: Dim("n", min=2)},))
    run = exported(model, torch.ones(4), dynamic_shapes=({0: Dim.AUTO},))
    assert "such as x_dim0 = 10" in caplog.text and "poisson" in caplog.text
    torch.testing.assert_close(run(torch.ones(9)), [torch.ones(9)])


def test_a_graph_module_has_its_guards_too(as_module, exported):
    model = torch.fx.symbolic_trace(as_module(lambda x: doubled_if_short(x) + 1))
    run = exported(model, torch.ones(9), dynamic_shapes=({0: Dim.AUTO},))
    for x in map(torch.randn, (1, 3, 9)):
        torch.testing.assert_close(run(x), [model(x)])


@torch.fx.wrap
def doubled_if_short(x):
    return x * 2 if x.shape[0] < 4 else x


def added_to(x):
    y = x * 2
    y[:, :4].reshape(-1).add_(1)
    return y


def every_other(x):
    y = x * 2
    y[:, ::2].flatten().add_(1)
    return y


def sorted_into(x):
    y = x * 2
    part = y[:, :4].reshape(-1)
    torch.sort(part + 1, out=(part, torch.empty_like(part, dtype=torch.int64)))
    return y


def edited_in_wrappers(x):
    y = x * 2
    with torch.enable_grad():
        part = y[:, :4].reshape(-1)
    with torch.autocast("cpu", enabled=False):
        part.add_(1)
    return y


@pytest.mark.parametrize(
    ("edited", "example"),
    [
        (added_to, (3, 6)),
        (added_to, (1, 6)),
        (every_other, (3, 6)),
        (sorted_into, (3, 6)),
        (edited_in_wrappers, (3, 6)),
    ],
)
def test_a_write_shows_where_reshape_gives_a_view(as_module, exported, edited, example):
    shapes = ({0: Dim("rows", max=9), 1: Dim("columns", min=4, max=9)},)
    run = exported(as_module(edited), torch.ones(example), dynamic_shapes=shapes)
    for x in map(torch.randn, [(1, 4), (1, 7), (3, 4), (3, 7)]):
        torch.testing.assert_close(run(x), [edited(x)])


def test_so_does_a_write_to_a_list(as_module):
    def edited(x):
        y = x * 2
        torch._foreach_add_([x * 3, y.t().flatten()], 1)
        return y

    fast = docc.pytorch.compile(as_module(edited), torch.ones(3, 6), ({0: Dim("rows", max=9)},))
    for x in map(torch.randn, [(1, 6), (4, 6)]):
        torch.testing.assert_close(fast(x), edited(x))


def test_and_one_to_a_buffer_that_only_the_next_call_reads(exported):
    class Marker(nn.Module):
        def __init__(self):
            super().__init__()
            self.marks = nn.Buffer(torch.zeros(10, 6))

        def forward(self, x):
            before = self.marks.sum()
            self.marks[: x.shape[0], :4].reshape(-1).add_(1)
            return before + x

    run = exported(model := Marker(), torch.ones(3), dynamic_shapes=({0: Dim("rows", max=9)},))
    for x in map(torch.randn, (3, 1, 2)):
        torch.testing.assert_close(run(x), [model(x)])


@pytest.mark.parametrize(("is_oblivious", "is_saved"), [(True, False), (False, True)])
def test_a_program_takes_only_the_sizes_that_copy_or_view_as_its_example(
    as_module, exported, caplog, is_oblivious, is_saved
):
    example, shapes = torch.ones(3, 7 if is_oblivious else 6), ({0: Dim.AUTO, 1: Dim.AUTO},)
    with torch.fx.experimental._config.patch(backed_size_oblivious=is_oblivious):
        program = torch.export.export(as_module(every_other), (example,), dynamic_shapes=shapes)
    if is_saved:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    run, x = exported(program, None), torch.randn(5, example.shape[1] + 2)
    assert "only at the sizes where that gives a view" in caplog.text
    torch.testing.assert_close(run(x), [every_other(x)])
    for other in (x[:1], x[:, 1:]):
        with pytest.raises(InputError):
            run(other.contiguous())


def test_a_view_that_data_decides_is_refused(as_module, exported):
    def edited(x):
        y = x[x[:, 0] > 0]
        y.t().flatten().add_(1)
        return y

    with pytest.raises(UnsupportedError, match=r"data decides whether aten.flatten.*\n +at "):
        exported(as_module(edited), torch.ones(3, 6))


def test_tensors_under_vmap_have_no_storage_to_look_at(as_module, exported):
    function = torch.vmap(lambda row: row.reshape(2, -1).sum(0).sin())
    run = exported(as_module(function), torch.ones(3, 6), dynamic_shapes=({0: Dim.AUTO},))
    torch.testing.assert_close(run(x := torch.randn(5, 6)), [function(x)])


@pytest.mark.parametrize("window", [(3, 2), (3,)])
def test_the_batch_may_be_a_convolutions_groups(as_module, exported, window):
    convolve = torch.conv2d if len(window) == 2 else torch.conv1d

    def own_filters(x):
        count, image = x.shape[0], x.shape[2:]
        filters = x.flatten(1)[:, : 12 * math.prod(window)].reshape(count * 6, 2, *window)
        biases = filters.flatten(1).sum(1)
        return convolve(x.reshape(1, count * 4, *image), filters, biases, 2, 1, 2, count * 2)

    shape = 4, *(11, 6)[: len(window)]
    run = exported(
        as_module(own_filters), torch.ones(2, *shape), dynamic_shapes=({0: Dim.DYNAMIC},)
    )
    for count in (1, 2, 5):
        x = torch.randn(count, *shape)
        torch.testing.assert_close(run(x), [own_filters(x)])


def test_a_path_for_one_does_not_hide_that_a_size_is_fixed(as_module, exported, caplog):
    model = as_module(lambda x: torch.conv1d(x, torch.ones(1, 1, 2), stride=x.shape[0]))
    exported(model, torch.ones(3, 1, 9), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert "one value: x.shape[0] = 3." in caplog.text
