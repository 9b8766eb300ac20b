"""What an export can tell `quantize`: which modules to leave alone, and the activations' ranges."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from docc import exporter, plugins
from docc.builder import Program
from docc.compiler import Options
from docc.compiler.progress import progress, stage
from docc.errors import InputError, OptionError
from docc.model import Model, Weight
from docc.passes.calibration import fixed_steps, with_ranges, with_steps
from docc.passes.layers import exclude_layers
from docc.runtime.tensors import Array

Weights = dict[str, Array]

_COMPARED_SAMPLES = 8


def check_arguments(quantize: str | None, calibration: object, exclude: object) -> None:
    if calibration is not None and quantize != "int8":
        raise OptionError(f'calibration needs quantize="int8", but that is {quantize!r}')
    if not isinstance(calibration, Iterable | None) or isinstance(calibration, Mapping | str):
        raise OptionError(f"calibration must give samples, but is a {type(calibration).__name__}")
    if not isinstance(exclude, list | tuple) or not all(isinstance(x, str) for x in exclude):
        raise OptionError(f"exclude must be a list of names of modules, but is {exclude!r}")
    if exclude and quantize is None:
        raise OptionError("exclude names modules that quantize leaves alone, but quantize is None")


def excluding(model: Model, patterns: Sequence[str]) -> Model:
    """A pattern names a module with all that it holds, or one weight."""
    chosen = set()
    for pattern in patterns:
        found = {
            number
            for number, weight in enumerate(model.weights)
            for name in weight.names
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not found:
            raise OptionError(f"exclude has {pattern!r}, but no module with weights is called so")
        chosen |= found
    entries = [
        replace(e, sdfg=exclude_layers(e.sdfg, [c for c, n in e.weights.items() if n in chosen]))
        for e in model.entries
    ]
    return replace(model, entries=entries)


def calibrated(
    model: Model, weights: Weights, samples: Iterable[Any], options: Options
) -> tuple[Model, Weights]:
    """With fixed steps as weights of their own. It logs the error on the first samples."""
    (entry,) = model.entries
    sdfg, ends = with_ranges(entry.sdfg)
    outputs = [*entry.outputs, *((f"docc.end{n}", c) for n, c in enumerate(ends))]
    measuring = replace(model, entries=[replace(entry, sdfg=sdfg, outputs=outputs)])
    exact = _on_cpu(measuring, weights, Options(options.math))
    steps, compared = _measured_steps(exact, samples, len(entry.outputs))

    sdfg, parameters = with_steps(entry.sdfg)
    names = [f"docc.{kind}{n}" for n in range(len(steps) // 2) for kind in ("steps", "zero")]
    added = [Weight((x,), c.dtype, c.shape, True) for x, c in zip(names, parameters, strict=True)]
    numbers = {c.name: number for number, c in enumerate(parameters, len(model.weights))}
    entry = replace(entry, sdfg=sdfg, weights={**entry.weights, **numbers})
    model = Model([entry], [*model.weights, *added])
    weights = weights | dict(zip(names, steps, strict=True))
    _log_errors(_on_cpu(model, weights, options), compared)
    return model, weights


def _measured_steps(
    exact: Program, samples: Iterable[Any], count: int
) -> tuple[list[Array], list[tuple[Any, list[Array]]]]:
    """Also gives the first samples, each with the first `count` outputs: the model's own."""
    lows: list[Array] = []
    highs: list[Array] = []
    compared = []
    with progress("calibrating", "reading samples"):
        for number, sample in enumerate(samples):
            stage(f"sample {number}")
            try:
                results = _call(exact, sample)
            except InputError as error:
                raise InputError(f"calibration sample {number}: {error}") from None
            low, high = results[count::2], results[count + 1 :: 2]
            lows = list(map(np.minimum, lows or low, low))
            highs = list(map(np.maximum, highs or high, high))
            if not all((x < np.inf).all() for x in (*highs, *(-x for x in lows))):
                raise InputError(f"calibration sample {number} gives a layer a NaN or an infinity")
            if number < _COMPARED_SAMPLES:
                # An iterator may fill the same tensors again.
                compared.append((copy.deepcopy(_detached(sample)), results[:count]))
    if not compared:
        raise OptionError("calibration is empty. Give at least one sample, or None.")
    return [x for ends in zip(lows, highs, strict=True) for x in fixed_steps(*ends)], compared


def _log_errors(rounded: Program, compared: Sequence[tuple[Any, list[Array]]]) -> None:
    pairs = [zip(_call(rounded, sample), wanted, strict=True) for sample, wanted in compared]
    for name, each in zip(rounded.output_names, zip(*pairs, strict=True), strict=True):
        got, wanted = (np.concatenate(side, None).astype(float) for side in zip(*each, strict=True))
        finite = np.isfinite(wanted)
        if size := np.linalg.norm(wanted[finite]):
            error = 100 * np.linalg.norm(got[finite] - wanted[finite]) / size
            message = "docc: in int8, %s is %.2g%% from floating point, on %d of the samples"
            logging.getLogger("docc").warning(message, name, error, len(compared))


def _on_cpu(model: Model, weights: Weights, options: Options) -> Program:
    bundle, (compiled,) = exporter.compile_bundle(model, [plugins.find_target("openmp")], options)
    return Program(bundle, compiled, weights)


def _call(program: Program, sample: Any) -> list[Array]:
    """Each sample starts from the state that the model has now."""
    sample, session = _detached(sample), program.session()
    if isinstance(sample, Mapping):
        return session(**{name: x for name, x in sample.items() if _is_array(x)})
    return session(*filter(_is_array, tree_leaves(sample)))


def _detached(sample: Any) -> Any:
    plain = dict(sample) if isinstance(sample, Mapping) else sample
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), plain)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)
