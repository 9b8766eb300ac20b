"""`docc.pytorch.compile`: graphs that are made ahead of time, and called without Dynamo."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from docc import compiler, plugins
from docc.compiler.progress import progress
from docc.errors import InputError
from docc.model import Model
from docc.model.description import describe
from docc.pytorch.capture.compiled_modules import original
from docc.pytorch.capture.decomposing import devices_of
from docc.pytorch.capture.overlap import share_memory
from docc.pytorch.options import Settings, read_options
from docc.pytorch.run.devices import following_flags, target_and_device
from docc.pytorch.run.loading import load, require_allowed_fallbacks
from docc.pytorch.translate.excluding import excluding, matching
from docc.pytorch.translate.host import Boxed
from docc.runtime import abi
from docc.runtime.entries import widens
from docc.runtime.launcher import Launcher

if TYPE_CHECKING:
    from docc.pytorch.exporting.sources import Source
    from docc.pytorch.exporting.tracing import Method

_REMEMBERED_SHAPES = 64
_NUMBERS = {int: int, float: float, bool: bool}
_NUMBERS |= {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def compile(
    model: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any = None, **options: Any
) -> Callable[..., Any]:
    """A function with the model's own arguments and results, for inference.

    `example_inputs` and `dynamic_shapes` are those of `export`, and `options` those of
    `torch.compile`. The function reads and changes the model's own parameters and buffers. All else
    about the model, such as its modules and its mode, is as it was at this call.
    """
    from docc.pytorch.exporting.methods import trace_module
    from docc.pytorch.exporting.obstacles import refuse

    started, settings, inner = time.perf_counter(), read_options(options), original(model)
    if settings.target is not None:
        plugins.find_target(settings.target)  # A wrong name should not wait for tracing.
    with torch.no_grad(), progress(f"compiling {type(inner).__name__}", "tracing"):
        methods = trace_module(model, "forward", example_inputs, {}, dynamic_shapes, False)
        refuse(x for method in methods for x in method.obstacles)
        paths = [_compiled(inner, method, settings, started) for method in methods]

    def function(*args: Any, **kwargs: Any) -> Any:
        for path in paths:
            try:
                given = path.inputs.read(args, kwargs)
                break
            except InputError:
                continue
        else:
            paths[0].inputs.read(args, kwargs)  # The most general tells what is wrong.
        return path.run(*given)

    return function


def _compiled(model: torch.nn.Module, method: Method, settings: Settings, started: float) -> _Path:
    from docc.pytorch.exporting.assembling import checking_entry, import_method

    def runner_for(target: plugins.Target) -> Boxed:
        options = settings.for_compiler()
        compiled = compiler.compile_model(described, target, options, describe(described))
        runner, launcher = load(type(model).__name__, imported, compiled, device, settings, started)
        launchers.append(launcher)
        return torch.no_grad()(runner.__call__) if imported.fallbacks else runner

    imported, launchers = import_method(method, set(method.changed), False), list[Launcher]()
    weights = enumerate(method.weights, len(method.inputs))
    names = {name: position for position, source in weights for name in source.names}
    imported = excluding(imported, matching(settings.exclude, names))
    require_allowed_fallbacks(imported, settings)
    described = Model([checking_entry("forward", method, imported)])
    target, device = target_and_device(settings.target, devices_of(method.aten))
    run = following_flags(runner_for, target, device)
    return _Path(model, method, run, launchers[0])


class _Path:
    def __init__(
        self, model: torch.nn.Module, method: Method, run: Boxed, launcher: Launcher
    ) -> None:
        self._run, self._changed, self._results = run, method.changed, method.results
        self.inputs, self._weights = _Inputs(method, launcher), _CurrentWeights(model, method)
        self._structure = method.program.call_spec.out_spec
        self._is_one_tensor = self._structure.is_leaf() and issubclass(
            self._results[0], torch.Tensor
        )

    def run(self, inputs: Sequence[Any], dimensions: Sequence[int]) -> Any:
        weights = self._weights.read()
        if self._changed:
            _refuse_overlap(inputs, [weights[position] for position in self._changed])
        outputs = self._run([*inputs, *weights, *dimensions])
        if self._changed:
            # One that was updated in place is copied onto itself, which PyTorch skips.
            with torch.no_grad():
                for position, value in zip(self._changed, outputs, strict=False):
                    weights[position].copy_(value)
        if self._is_one_tensor:
            return outputs[-1]
        given = iter(outputs[len(self._changed) :])
        leaves = [None if kind is type(None) else next(given) for kind in self._results]
        pairs = zip(leaves, self._results, strict=True)
        return self._structure.unflatten([_NUMBERS[k](x) if k in _NUMBERS else x for x, k in pairs])


def _refuse_overlap(inputs: Sequence[torch.Tensor], changed: Sequence[torch.Tensor]) -> None:
    """The graph was traced for inputs that no update reaches."""
    storages = {tensor.untyped_storage() for tensor in inputs}
    for buffer in changed:
        if buffer.untyped_storage() in storages and any(share_memory(x, buffer) for x in inputs):
            raise InputError(
                "an input shares memory with a buffer that the model changes. Clone it."
            )


class _Inputs:
    """From a call's arguments to checked, row-major tensors and the values of the dimensions."""

    def __init__(self, method: Method, launcher: Launcher) -> None:
        assert method.module is not None
        self._method, self._launcher = method, launcher
        self._structure = method.program.call_spec.in_spec
        args, kwargs = method.program.example_inputs
        leaves = pytree.tree_leaves((args, kwargs))
        self._constants = {n: x for n, x in enumerate(leaves) if not isinstance(x, torch.Tensor)}
        self._count, self._keywords = len(args), list(kwargs)
        self._is_flat = not kwargs and all(isinstance(x, torch.Tensor) for x in args)
        parameters = inspect.signature(method.module.forward).parameters.values()
        self._positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self._checked = functools.lru_cache(_REMEMBERED_SHAPES)(self._check)

    def read(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], list[int]]:
        if kwargs or not self._is_flat or len(args) != self._count:
            args = self._tensors(args, kwargs)
        try:
            kinds: list[Any] = [
                (type(x), x.shape, x.dtype, x.device, x.is_contiguous() and not x.is_neg())
                for x in args
            ]
        except AttributeError:
            raise InputError(
                f"expected tensors, but got {[type(x).__name__ for x in args]}"
            ) from None
        dimensions, are_ready = self._checked(*kinds)
        if not are_ready:
            pairs = zip(args, self._method.inputs, strict=True)
            args = [x.resolve_neg().to(source.example.dtype).contiguous() for x, source in pairs]
        return args, dimensions

    def _tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """An argument may come by position or by name, however its example came."""
        named = dict(zip(self._positional[self._count :], args[self._count :], strict=False))
        given, named = list(args[: self._count]), named | dict(kwargs)
        surplus = len(args) + len(kwargs) - len(given) - len(named)
        given += [named.pop(x) for x in self._positional[len(given) : self._count] if x in named]
        if surplus or len(given) != self._count or named.keys() != set(self._keywords):
            expected = [*self._positional[: self._count], *self._keywords]
            raise InputError(
                f"expected the arguments that the example had, {expected}, but got {len(args)} by "
                f"position and {[*kwargs]}"
            )
        try:
            leaves = self._structure.flatten_up_to(
                (tuple(given), {x: named[x] for x in self._keywords})
            )
        except ValueError as error:
            raise InputError(
                f"the arguments are nested otherwise than the example: {error}"
            ) from None
        for position, constant in self._constants.items():
            if type(leaves[position]) is not type(constant) or leaves[position] != constant:
                raise InputError(
                    f"an argument that is no tensor is compiled in: expected {constant!r}, but got "
                    f"{leaves[position]!r}"
                )
        return [x for position, x in enumerate(leaves) if position not in self._constants]

    def _check(
        self, *kinds: tuple[type, torch.Size, torch.dtype, torch.device, bool]
    ) -> tuple[list[int], bool]:
        described = (abi.Tensor * len(kinds))()
        for source, entry, kind in zip(self._method.inputs, described, kinds, strict=True):
            cls, shape, dtype, device, _ = kind
            wanted = source.example
            fits = dtype == wanted.dtype or widens(_name(dtype), _name(wanted.dtype))
            if not (
                fits and _is_plain(cls) and (device, len(shape)) == (wanted.device, wanted.ndim)
            ):
                raise InputError(
                    f'input "{source.names[0]}": expected a tensor of {wanted.dtype} with '
                    f"{wanted.ndim} dimensions on {wanted.device}, but got a {cls.__name__} of "
                    f"{dtype}{list(shape)} on {device}"
                )
            entry.dtype, entry.rank = abi.DTYPES.index(_name(wanted.dtype)), len(shape)
            entry.shape[: len(shape)] = shape
        self._launcher.check_shapes(described)
        shown = self._method.sizes.dimensions.values()
        dimensions = [(kinds[d.input][1][d.axis] - d.offset) // d.scale for d in shown]
        pairs = zip(kinds, self._method.inputs, strict=True)
        return dimensions, all(kind[-1] and kind[2] == x.example.dtype for kind, x in pairs)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_plain(cls: Any) -> bool:
    """A subclass that takes over dispatch may have no memory of its own."""
    return (
        issubclass(cls, torch.Tensor) and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


class _CurrentWeights:
    """The model's parameters and buffers as they are at each call."""

    def __init__(self, model: torch.nn.Module, method: Method) -> None:
        self._sources = method.weights
        places = [[_place(model, name, x.example) for name in x.names] for x in method.weights]
        self._tables, self._keys = [each[0][0] for each in places], [each[0][1] for each in places]
        self._tied = [(n, *place) for n, each in enumerate(places) for place in each[1:]]
        self._wrappers = [each for x in method.weights for each in _wrappers(model, x)]
        self._layouts = [_layout(source.example) for source in method.weights]
        self._is_unchanged = _guard([source.example for source in method.weights])

    def read(self) -> list[torch.Tensor]:
        weights: list[Any] = list(map(dict.get, self._tables, self._keys))
        if not self._is_unchanged(*weights):
            for source, weight, layout in zip(self._sources, weights, self._layouts, strict=True):
                if not _is_plain(type(weight)) or _layout(weight) != layout:
                    raise _changed(source.names[0], "has got another type, shape, layout or device")
            self._is_unchanged = _guard(weights)
        for name, table, key, wrapper in self._wrappers:
            if table.get(key) is not wrapper:
                raise _changed(name, "has been replaced")
        for position, table, key in self._tied:
            if (other := table.get(key)) is not weights[position] and not (
                isinstance(other, torch.Tensor) and other.is_set_to(weights[position])
            ):
                raise _changed(self._sources[position].names[0], "has been untied")
        return weights


def _place(model: torch.nn.Module, name: str, traced: torch.Tensor) -> tuple[dict[str, Any], str]:
    """The dict that holds a weight, and its key. A constant that tracing has made is in none."""
    *path, key = name.split(".")
    owner: object = model
    for part in path:
        owner = getattr(owner, part, None)
    tables = [vars(owner)] if isinstance(owner, torch.Tensor) else []
    if isinstance(owner, torch.nn.Module):
        tables = [owner._parameters, owner._buffers, vars(owner)]
    return next((x for x in tables if isinstance(x.get(key), torch.Tensor)), {key: traced}), key


def _wrappers(
    model: torch.nn.Module, weight: Source
) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    """The tensors that hold a weight, with their names and places."""
    for name, path in zip(weight.names, weight.paths, strict=True):
        for depth in range(1, len(path) + 1):
            table, key = _place(model, outer := name.rsplit(".", depth)[0], weight.example)
            yield outer, table, key, table[key]


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """PyTorch's own check that tensors are like these. It also fails when a mode has changed."""
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def _changed(name: str, how: str) -> InputError:
    return InputError(f"since the model was compiled, the weight {name!r} {how}. Compile it again.")
