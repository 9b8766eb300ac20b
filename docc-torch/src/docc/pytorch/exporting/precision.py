"""What an export can tell `quantize`: which modules to leave alone, and the activations' ranges."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from docc import exporter, plugins
from docc.builder import Program
from docc.compiler import Options
from docc.compiler.progress import progress, stage
from docc.errors import InputError, OptionError
from docc.model import Entry, Model, Weight
from docc.model.storing import weights_behind
from docc.passes.calibration import Statistics, calibrate, layer_inputs, with_statistics
from docc.passes.layers import exclude_layers
from docc.pytorch.options import check_exclude
from docc.pytorch.translate.excluding import matching
from docc.runtime.tensors import Array
from docc.sdfg import Library
from docc.sdfg.dtypes import float32
from docc.sdfg.scalar import memlets

Weights = dict[str, Array]

_COMPARED_SAMPLES = 8


def check_arguments(quantize: str | None, calibration: object, exclude: object) -> None:
    if calibration is not None and quantize != "int8":
        raise OptionError(f'calibration needs quantize="int8", but that is {quantize!r}')
    if not isinstance(calibration, Iterable | None) or isinstance(calibration, Mapping | str):
        raise OptionError(f"calibration must give samples, but is a {type(calibration).__name__}")
    check_exclude(exclude, quantize)


def excluding(model: Model, patterns: Sequence[str]) -> Model:
    names = {name: number for number, weight in enumerate(model.weights) for name in weight.names}
    chosen = matching(patterns, names)
    entries = [
        replace(e, sdfg=exclude_layers(e.sdfg, [c for c, n in e.weights.items() if n in chosen]))
        for e in model.entries
    ]
    return replace(model, entries=entries)


def calibrated(
    model: Model, weights: Weights, samples: Iterable[Any], options: Options
) -> tuple[Model, Weights]:
    """Rounded, with its settings as weights of their own. It logs the first samples' error."""
    if len({_layers(entry) for entry in model.entries}) > 1:
        raise OptionError(
            "calibration needs the same layers at all sizes, but they differ between the paths. "
            "Narrow dynamic_shapes, or give no calibration."
        )
    measuring = replace(model, entries=list(map(_with_statistics, model.entries)))
    exact = _on_cpu(measuring, weights, Options(options.math))
    statistics, compared = _measured(exact, samples, len(model.entries[0].outputs))

    entries = []
    for entry in model.entries:
        sdfg, settings = calibrate(entry.sdfg, statistics)
        numbers = {x.container.name: n for n, x in enumerate(settings, len(model.weights))}
        entries.append(replace(entry, sdfg=sdfg, weights={**entry.weights, **numbers}))
    added = (Weight((x.name,), float32, x.value.shape, True) for x in settings)
    model = Model(entries, [*model.weights, *added])
    weights = weights | {x.name: x.value for x in settings}
    model, weights = exporter.round_weights(model, weights, options)
    _log_errors(_on_cpu(model, weights, options), compared)
    return model, weights


def _layers(entry: Entry) -> tuple[tuple[frozenset[int], ...], ...]:
    """For each of its `Statistics`, the weights of the layers that it is for."""

    def behind(layer: Library) -> frozenset[int]:
        read = (access.container for access in memlets(layer.operands[1].value))
        return frozenset(weights_behind(entry, read))

    return tuple(tuple(map(behind, layers)) for layers in layer_inputs(entry.sdfg).values())


def _with_statistics(entry: Entry) -> Entry:
    sdfg, added = with_statistics(entry.sdfg)
    outputs = [*entry.outputs, *((f"docc.statistic{n}", c) for n, c in enumerate(added))]
    return replace(entry, sdfg=sdfg, outputs=outputs)


def _measured(
    exact: Program, samples: Iterable[Any], count: int
) -> tuple[list[Statistics], list[tuple[Any, list[Array]]]]:
    """Also gives the first samples, each with the first `count` outputs: the model's own."""
    total: list[Statistics] = []
    compared, width = [], len(Statistics._fields)
    with progress("calibrating", "reading samples"):
        for number, sample in enumerate(samples):
            stage(f"sample {number}")
            try:
                results = _call(exact, sample)
            except InputError as error:
                raise InputError(f"calibration sample {number}: {error}") from None
            found = [Statistics(*results[n : n + width]) for n in range(count, len(results), width)]
            if not all(np.isfinite([x.squares, x.gains]).all() for x in found):
                raise InputError(f"calibration sample {number} gives a layer a NaN or an infinity")
            total = list(map(Statistics.joined, total, found)) or found
            if number < _COMPARED_SAMPLES:
                # An iterator may fill the same tensors again.
                compared.append((copy.deepcopy(_detached(sample)), results[:count]))
    if not compared:
        raise OptionError("calibration is empty. Give at least one sample, or None.")
    return total, compared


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
    """Each sample starts from the state that the model has now. Labels follow the inputs."""
    sample, session, names = _detached(sample), program.session(), program.input_names
    first = sample[0] if isinstance(sample, tuple | list) and sample else sample
    if isinstance(first, Mapping) and (first is sample or first.keys() >= set(names)):
        return session(**{name: x for name, x in first.items() if name in names})
    return session(*[x for x in tree_leaves(sample) if _is_array(x)][: len(names)])


def _detached(sample: Any) -> Any:
    plain = dict(sample) if isinstance(sample, Mapping) else sample
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), plain)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)
