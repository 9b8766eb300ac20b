"""Exports of small modules, run through GraphExecutor and compared with eager."""

import json
from collections import namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import docc.pytorch
from docc.cli import main
from docc.errors import FormatError, InputError, OptionError, OutOfRangeError, UnsupportedError
from docc.runtime import GraphExecutor


def assert_matches(run, model, *inputs):
    expected = [x for x in torch.utils._pytree.tree_leaves(model(*inputs)) if x is not None]
    torch.testing.assert_close(run(*inputs), expected, rtol=1e-4, atol=1e-5)


def small_network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)
    network = nn.Sequential(*layers)
    network(torch.randn(4, 3, 8, 8))
    return network.eval()


def test_weights_have_their_state_dict_names_and_can_be_swapped(exported, tmp_path):
    model, other, x = small_network(), small_network(), torch.randn(1, 3, 8, 8)
    run = exported(model, x, dynamic_shapes=({0: Dim("batch", max=40)},))
    assert (run.input_names, run.input_shapes) == (["input"], [("batch", 3, 8, 8)])
    assert (run.output_names, run.output_shapes) == (["output0"], [("batch", 5)])
    saved = safetensors.torch.load_file(tmp_path / "model/weights.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)
    for batch in (1, 2, 40):
        assert_matches(run, model, torch.randn(batch, 3, 8, 8))
    with pytest.raises(InputError, match=r'batch <= 40, but got batch = 41 \(from input "input"\)'):
        run(torch.randn(41, 3, 8, 8))

    run.load_params(other.state_dict())
    assert_matches(run, other, x)
    # Checkpoints often leave out the counter, which no kernel reads.
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if "tracked" not in k}
    run.load_params(state)
    assert_matches(run, model, x.to(memory_format=torch.channels_last).requires_grad_())


Pair = namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, X, extra, *, scale, flag=False, mask=None):
        y = (X + extra["bias"][0]) * scale if flag else X
        return {"y": y, "more": [Pair(y.amin(0), y.amax()), None, X], "rows": X.shape[0] + 1}


def test_a_negated_view_is_not_read_as_its_memory(exported):
    x = torch.randn(4, dtype=torch.complex64).conj().imag
    run = exported(nn.ReLU(), torch.randn(4))
    with pytest.raises(InputError, match="resolve_neg"):
        run(x)
    assert_matches(run, nn.ReLU(), x.resolve_neg())


@pytest.mark.parametrize("part", [slice(4, 14), slice(0, 20, 2)])
def test_as_strided_of_an_example_that_lies_inside_a_larger_tensor(as_module, exported, part):
    model = as_module(lambda x: x[1:].as_strided((3,), x.stride(), x[2:].storage_offset()) + 1)
    x = torch.arange(20.0)[part]
    with pytest.raises(UnsupportedError, match=r"(?s)storage of 'x'.*clone"):
        exported(model, x)
    assert_matches(exported(model, x.clone()), model, x)


def test_keyword_inputs_and_nested_outputs(exported):
    x, y = torch.randn(3, 4), torch.randn(5, 4)
    rows = {0: Dim("rows")}
    run = exported(
        Nested(),
        (x, {"bias": [x]}),
        kwargs={"flag": True, "scale": torch.tensor(2.0), "mask": None},
        dynamic_shapes={"X": rows, "extra": {"bias": [rows]}}
        | dict.fromkeys(["flag", "scale", "mask"]),
    )
    assert run.input_names == ["X", "extra.bias.0", "scale"]
    assert run.output_names == ["y", "more.0.low", "more.0.high", "more.2", "rows"]
    run.run(X=y, scale=np.float32(3), **{"extra.bias.0": y * y})
    result = (y + y * y) * 3
    expected = [result, result.amin(0), result.amax(), y, torch.tensor(6)]
    torch.testing.assert_close(run.get_outputs(), expected)
    with pytest.raises(
        InputError, match=r"expected float32\[rows, 4\] with rows = 5 .* got .*3, 4"
    ):
        run(y, x, np.float32(3))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.arange(6.0), persistent=False)
        self.plain = torch.linspace(0, 1, 11)

    def forward(self, tokens):
        return self.head(self.embed(tokens) + self.steps) * self.plain + torch.tensor([0.5] * 11)


def test_tied_weights_and_constants(exported):
    other, tokens = Tied(), torch.tensor([[1, 10, 3]])
    run = exported(Tied(), {"tokens": tokens})
    assert len({"embed.weight", "head.weight"} & run.params.keys()) == 1
    for names in (["embed.weight", "head.weight"], ["embed.weight"], ["head.weight"]):
        other = Tied()
        run.load_params({name: other.state_dict()[name] for name in names})
        assert_matches(run, other, tokens)
    with pytest.raises(InputError, match="are one weight in the model, but their values differ"):
        run.load_params({"embed.weight": torch.ones(11, 6), "head.weight": torch.zeros(11, 6)})
    with pytest.raises(OutOfRangeError):
        run(tokens + 1)
    assert_matches(run, other, tokens)


def test_derived_sizes_and_those_that_need_floats(as_module, exported):
    model = as_module(lambda x: nn.functional.interpolate(x.view(1, 2, -1), scale_factor=1.5))
    run = exported(model, torch.randn(8), dynamic_shapes=({0: 2 * Dim("half", min=2)},))
    assert run.input_shapes == [("2 * half",)]
    for length in (4, 6, 14):
        assert_matches(run, model, torch.randn(length))
    for length in (2, 7):
        with pytest.raises(InputError, match="half"):
            run(torch.randn(length))


def test_a_branch_in_a_saved_program_becomes_a_condition(as_module, exported, tmp_path):
    model, x = as_module(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1), torch.randn(4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "model.pt2")
    run = exported(torch.export.load(tmp_path / "model.pt2"), None)
    assert_matches(run, model, torch.randn(7))
    with pytest.raises(InputError, match="x_dim0 % 3 == 1, but got x_dim0 = 5"):
        run(torch.randn(5))


def test_a_transformer_layer_with_dynamic_batch_and_length(exported):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    run = exported(model, torch.randn(2, 5, 16), dynamic_shapes=shapes)
    for batch, length in [(1, 1), (1, 4), (3, 7)]:
        assert_matches(run, model, torch.randn(batch, length, 16))


def test_half_precision_and_an_example_that_is_not_row_major(as_module, exported):
    model = as_module(lambda x: x.permute(0, 2, 3, 1).view(-1, 3) * 2)
    x = torch.randn(2, 3, 4, 5, dtype=torch.bfloat16)
    last = x.to(memory_format=torch.channels_last)
    run = exported(model, last)
    assert run.input_dtypes == run.output_dtypes == ["bfloat16"]
    torch.testing.assert_close(run(x) + run(last), [model(last)] * 2, rtol=0, atol=0)


def test_control_flow(as_module, exported):
    model = as_module(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    run = exported(model, torch.ones(3))
    assert_matches(run, model, torch.ones(3))
    assert_matches(run, model, -torch.ones(3))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: torch.linalg.svd(x)[0].unique(dim=0), "(?s)linalg_svd.*unique"),
        (lambda x: x.add_(1) * 2, "changes its input 'x'"),
        (lambda x: x.t()[0].zero_() + 1, "changes its input 'x'"),
        (nn.BatchNorm1d(3), r"(?s)running statistics.*\.eval\(\)"),
        (nn.Dropout(), "dropout"),
    ],
)
def test_what_cannot_run_alone_is_refused_by_name(as_module, tmp_path, model, message):
    with pytest.raises(UnsupportedError, match=message):
        docc.pytorch.export(as_module(model), torch.randn(3, 3), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_bad_arguments_are_refused_before_tracing(as_module, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FormatError, match="neither empty nor an exported model"):
        docc.pytorch.export(as_module(None), torch.ones(1), tmp_path)
    with pytest.raises(OptionError, match="not builtin_function"):
        docc.pytorch.export(torch.sin, torch.ones(1), tmp_path / "model")


def test_the_command_compiles_a_saved_program(tmp_path, capsys):
    model, file, folder = small_network(), tmp_path / "it's a modèl.pt2", tmp_path / "out dir"
    shapes = ({0: Dim("batch")},)
    program = torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    assert main(["compile", str(file), "-o", str(folder), "-t", "sequential"]) == 0
    assert json.loads((folder / "manifest.json").read_text())["libraries"][0]["device"] == "cpu"
    run = GraphExecutor(folder / "sequential.so")
    run.set_output_type("torch")
    assert_matches(run, model, torch.randn(1, 3, 8, 8))

    file.write_bytes(file.read_bytes()[:1000])
    assert main(["compile", str(file), "-o", str(folder)]) == 1
    assert "is truncated" in capsys.readouterr().err
