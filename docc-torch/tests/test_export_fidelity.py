"""An export computes what its model computes, or refuses the call."""

import dataclasses
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

import docc.pytorch
from docc import exporter
from docc.errors import InputError

SIZES = ({0: Dim("rows"), 1: Dim("columns")},)


def refused_shapes(run, model):
    """Of four shapes, those that are refused. The others must be right."""
    refused = set()
    for shape in itertools.product((1, 5), (1, 6)):
        x = torch.randn(shape)
        try:
            got = run(x)
        except InputError as error:
            assert "1, but got" in str(error)
            refused.add(shape)
        else:
            torch.testing.assert_close(got, [model(x)])
    return refused


ONE_ROW = {(1, 1), (1, 6)}


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, set()),
        (lambda x: x * 3 if x.shape[0] > 1 else x + 3, set()),
        (lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3, set()),
        (lambda x: x * 2 if x.numel() == 1 else x * 3, set()),
        (lambda x: x * torch.tensor([2.0 if x.shape[0] == 1 else 3.0]), set()),
        (lambda x: x.clamp(max=0.1) if x.shape[0] == 1 else x.clamp(max=0.2), set()),
        (lambda x: x.squeeze(0) * 2, ONE_ROW),
        (lambda x: x * x.squeeze(0).ndim, set()),
        (lambda x: x * (3 if x.shape[0] == 1 else 1 + 2), set()),
        pytest.param(
            lambda x: x[:2].sum(0) + x.mean(0),
            set(),
            marks=pytest.mark.skipif(
                torch.__version__ < "2.12", reason="torch takes the slice's size to depend on data"
            ),
        ),
        (lambda x: x.t().contiguous().view(-1) * x.shape[0], set()),
    ],
)
def test_size_one_runs_unless_an_output_changes_its_rank(as_module, exported, function, refused):
    # On zeros, most of these branches agree.
    run = exported(as_module(function), torch.zeros(4, 3), dynamic_shapes=SIZES)
    assert refused_shapes(run, function) == refused


def test_questions_about_layout_leave_the_size_one_alone(as_module, exported):
    def function(x):
        image = x[:, None, None, :1].expand(-1, 4, 4, 3).contiguous().permute(0, 3, 1, 2)
        return torch.conv2d(image, torch.ones(2, 3, 2, 2)).sum() + x[:1].expand_as(x).t().flatten()

    run = exported(as_module(function), torch.zeros(4, 3), dynamic_shapes=[[Dim.DYNAMIC] * 2])
    assert not refused_shapes(run, function)


def test_size_one_with_control_flow(as_module, exported):
    def function(x):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return torch.cond(x.shape[0] > 3, torch.neg, torch.exp, (x,))

    run = exported(as_module(function), torch.zeros(4, 3), dynamic_shapes=({0: Dim("rows")},))
    for x in (torch.ones(1, 3), -torch.ones(1, 3), torch.ones(5, 3)):
        torch.testing.assert_close(run(x), [function(x)])


def test_a_decomposition_with_a_case_for_size_one(as_module, exported):
    with torch.library._scoped_library("fidelity", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl(
            "scale", lambda x: x * (2 if x.shape[0] == 1 else 3), "CompositeImplicitAutograd"
        )
        model = as_module(torch.ops.fidelity.scale)
        run = exported(model, torch.zeros(4, 3), dynamic_shapes=SIZES)
        assert not refused_shapes(run, model)


def saved(model, example, shapes, tmp_path):
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    return torch.export.load(tmp_path / "model.pt2")


@pytest.mark.parametrize("dimension", [Dim("rows"), Dim.DYNAMIC])
def test_a_program_that_assumed_two_refuses_one(as_module, exported, tmp_path, caplog, dimension):
    model = nn.Sequential(nn.ReLU(), as_module(lambda x: x * 2 if x.shape[0] == 1 else x))
    run = exported(saved(model, torch.randn(4, 6), ({0: dimension},), tmp_path), None)
    assert "refuses the size 1" in caplog.text
    with pytest.raises(InputError, match="!= 1"):
        run(torch.ones(1, 6))
    torch.testing.assert_close(run(torch.ones(2, 6)), [torch.ones(2, 6)])


def test_a_program_that_did_not_assume_two_takes_one(as_module, exported, tmp_path):
    model = as_module(lambda x: x.softmax(0) + x.mean(1, keepdim=True))
    with shape_config.patch(backed_size_oblivious=True):
        loaded = saved(model, torch.randn(1, 3), SIZES, tmp_path)
        fresh = torch.export.export(model, (torch.randn(4, 3),), dynamic_shapes=SIZES)
    for program in (loaded, fresh):
        assert not refused_shapes(exported(program, None), model)


def hooked_wrapper():
    model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="docc")
    model._orig_mod.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model._orig_mod.register_forward_hook(lambda _, args, y: y + 1)
    model.register_forward_pre_hook(lambda _, args: args[0] - 1)
    model.register_forward_pre_hook(lambda _, a, k: ((a[0].sin(),), k), with_kwargs=True)
    model.register_forward_hook(lambda _, args, y: y.tanh())
    model.register_forward_hook(lambda _, args, kwargs, y: y * 3, with_kwargs=True)
    return model


def hook_that_reads_its_input():
    model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="docc")
    model._orig_mod.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.register_forward_hook(lambda _, args, y: y + args[0])
    return model


def compiled_in_place():
    model = nn.Sequential(nn.Linear(4, 4))
    model.compile(backend="docc")
    model.register_forward_hook(lambda _, args, y: y.tanh())
    return model


@pytest.mark.filterwarnings("ignore:.*compile")
@pytest.mark.parametrize(
    "make",
    [
        hooked_wrapper,
        hook_that_reads_its_input,
        compiled_in_place,
        lambda: nn.Sequential(hooked_wrapper(), compiled_in_place()),
    ],
)
def test_hooks_on_compiled_modules_are_exported(exported, make):
    model, x = make(), torch.randn(2, 4)
    run = exported(model, x)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(run(x), [model(x)])


def test_hooks_leave_the_names_of_a_compiled_module(exported):
    run = exported(hooked_wrapper(), torch.randn(2, 4))
    assert (run.input_names, set(run.params)) == (["input"], {"0.weight", "0.bias"})


def test_explain_runs_the_hooks_of_a_compiled_module():
    model, seen = torch.compile(nn.Linear(4, 3), backend="docc"), set()
    model.register_forward_pre_hook(lambda _, args: args[0].repeat(1, 2))
    model.register_forward_hook(lambda module, args, y: seen.add((module, y.shape)))
    docc.pytorch.explain(model, torch.randn(5, 2), runs=1)
    assert seen == {(model, (5, 3))}


class Memory:
    """Like a key-value cache, it keeps nothing but tensors."""

    def __init__(self, parts):
        self.parts = [part for part in parts if isinstance(part, torch.Tensor)]


pytree.register_pytree_node(
    Memory,
    lambda memory: (memory.parts, None),
    lambda parts, _: Memory(parts),
    serialized_type_name="tests.Memory",
    flatten_with_keys_fn=lambda memory: (
        [(pytree.SequenceKey(n), part) for n, part in enumerate(memory.parts)],
        None,
    ),
)


@dataclasses.dataclass
class Step:
    total: torch.Tensor
    memory: Memory


torch.export.register_dataclass(Step, serialized_type_name="tests.Step")


def test_objects_that_are_registered_with_pytree(as_module, exported):
    model = as_module(lambda x: Step(sum(x.parts), Memory([*x.parts, x.parts[0] * 2])))
    a, b = torch.randn(3), torch.randn(3)
    rows = {0: Dim("rows")}
    run = exported(model, (Memory([a, b]),), dynamic_shapes=([rows, rows],))
    assert run.input_names == ["x.0", "x.1"]
    assert run.output_names == ["total", "memory.0", "memory.1", "memory.2"]
    torch.testing.assert_close(run(b[:1], a[:1]), [x[:1] for x in (a + b, b, a, b * 2)])


class Keywords(nn.Module):
    def forward(self, a, b=None, *, c=None, **more):
        return sum(x for x in pytree.tree_leaves((a, b, c, more)) if x is not None)


X, Y, N = torch.ones(2), torch.zeros(2), torch.ones(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("args", "kwargs", "of_module", "of_program"),
    [
        ((X, Y), {}, False, False),
        ((X,), {"c": Y}, False, False),
        ((), {"a": X, "b": Y}, False, True),
        ((), {"b": X, "a": Y}, True, True),
        ((), {"b": N, "a": Y}, True, False),
        ((X,), {"c": Y, "b": 2}, False, False),
        ((X,), {"z": Y, "c": X + 1}, True, True),
        ((X,), {"z": Y, "y": X + 1}, False, True),
        ((), {"a": {"z": X, "y": Y}}, False, False),
    ],
)
def test_names_are_asked_for_where_the_order_could_mislead(
    monkeypatch, tmp_path, args, kwargs, of_module, of_program
):
    class Described(Exception):
        pass

    def stop(model, *_, **__):
        raise Described(model.entries[0].by_name_only)

    def by_name_only(model, inputs, **options):
        with pytest.raises(Described) as stopped:
            docc.pytorch.export(model, inputs, tmp_path / "model", **options)
        return stopped.value.args[0]

    monkeypatch.setattr(exporter, "compile_bundle", stop)
    assert by_name_only(Keywords(), args, kwargs=kwargs) == of_module
    assert by_name_only(torch.export.export(Keywords(), args, kwargs), None) == of_program


def test_pytorch_still_decomposes_in_a_process_that_has_exported(tmp_path):
    script = f"""
import torch, docc.pytorch
model, x = torch.nn.Upsample(scale_factor=2), torch.randn(1, 2, 3, 3)
docc.pytorch.export(model, x, {str(tmp_path)!r})
resize = torch.ops.aten._upsample_nearest_exact1d
table = torch._decomp.get_decompositions([resize])  # ONNX's exporter asks for it too.
program = torch.export.export(model, (x,)).run_decompositions(table)
assert torch.equal(program.module()(x), model(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
