"""`docc inspect`, `docc run` and `docc bench`, which work on an exported folder."""

from __future__ import annotations

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from docc.cli import Commands
from docc.errors import FormatError, InputError
from docc.runtime import GraphExecutor
from docc.runtime.manifest import entries_of, read_manifest, spec_text
from docc.runtime.tensors import Array, numpy_dtype


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("inspect", help="describe an exported model, running none of it")
    parser.add_argument("model", type=Path, help="the exported folder")
    parser.add_argument("--weights", action="store_true", help="list each weight")
    parser.add_argument("--json", action="store_true", help="print the manifest")
    parser.set_defaults(action=_inspect)

    parser = commands.add_parser("run", help="run an exported model on .npy files")
    _add_model(parser, "in the model's order, or as NAME=FILE")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(),
        help="a folder for output0.npy, output1.npy and so on (default: this one), or for a model "
        "with one output a .npy file",
    )
    parser.set_defaults(action=_run)

    parser = commands.add_parser("bench", help="time an exported model")
    _add_model(parser, "as for run (default: zeros of the examples' shapes)")
    parser.add_argument("--repeat", type=int, default=5, help="how many results")
    parser.add_argument("--number", type=int, default=5, help="calls in each, at least")
    parser.add_argument("--min-repeat-ms", type=float, default=100, help="time of each, at least")
    parser.add_argument("--end-to-end", action="store_true", help="include copies to and fro")
    parser.set_defaults(action=_bench)


def _add_model(parser: ArgumentParser, inputs_help: str) -> None:
    parser.add_argument("model", type=Path, help="the exported folder; its native code will run")
    parser.add_argument("inputs", nargs="*", metavar="INPUT.npy", help=inputs_help)
    parser.add_argument("-d", "--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--params", type=Path, metavar="FILE", help="other weights, as safetensors")
    parser.add_argument("--threads", type=int, help="for one call (default: all cores)")


def _show(line: str) -> None:
    """Names come from the model, and must not steer the terminal."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _inspect(arguments: Namespace) -> None:
    manifest = read_manifest(
        arguments.model.parent if arguments.model.is_file() else arguments.model
    )
    if arguments.json:
        print(json.dumps(manifest, indent=1))
        return
    _show(f"model     {manifest['model_id']}, format version {manifest['format_version']}")
    for entry in (entries := entries_of(manifest)):
        if len(entries) > 1 or entry["by_name_only"]:
            _show(f"entry     {entry['name']}{', inputs by name only' * entry['by_name_only']}")
        for kind in ("input", "output"):
            for spec in entry[f"{kind}s"]:
                _show(f"{kind:9} {spec['name']}: {spec_text(spec)}")
        if entry["conditions"]:
            _show(f"requires  {', '.join(entry['conditions'])}")
        for conditions in entry.get("paths", ()):
            _show(f"path      {', '.join(conditions)}")
    if settings := manifest.get("generator"):
        _show(f"generator {settings['max_length']} tokens, stops at {settings['stop_tokens']}")
    for extra in manifest.get("extra_files", ()):
        _show(f"file      {extra['name']}")
    params = manifest["params"]
    for spec in params:
        if spec.get("state"):
            _show(f"state     {spec['name']}: {spec_text(spec)}")
    size = sum(math.prod(p["shape"]) * numpy_dtype(p["dtype"]).itemsize for p in params)
    _show(f"weights   {len(params)} tensors, {size / 2**20:.1f} MiB")
    for spec in params if arguments.weights else ():
        _show(f"{'':9} {' = '.join([spec['name'], *spec['aliases']])}: {spec_text(spec)}")
    for library in manifest["libraries"]:
        _show(f"library   {library['file']} for {library['device']}: {library['built_for']}")


def _executor(arguments: Namespace) -> GraphExecutor:
    executor = GraphExecutor(arguments.model, arguments.device)
    if arguments.threads is not None:
        executor.threads = arguments.threads
    if arguments.params is not None:
        executor.load_params(arguments.params)
    return executor


def _infer(executor: GraphExecutor, given: Sequence[str]) -> None:
    values, named = [], {}
    for text in given:
        name, _, file = text.partition("=")
        if not file or (name not in executor.input_names and Path(text).exists()):
            values.append(_read_array(text))
        elif name in named:
            raise InputError(f'input "{name}" is given twice')
        else:
            named[name] = _read_array(file)
    executor.infer(*values, **named)


def _read_array(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise FormatError(f"{path} is not a whole .npy file of numbers: {error}") from None
    # The format has no name for bfloat16, which NumPy saves as two plain bytes.
    return array.view(numpy_dtype("bfloat16")) if array.dtype == np.dtype("V2") else array


def _run(arguments: Namespace) -> None:
    executor, place = _executor(arguments), arguments.output
    paths = [place / f"output{n}.npy" for n in range(executor.output_count)]
    if place.suffix == ".npy":
        if len(paths) != 1:
            raise InputError(f"the model has {len(paths)} outputs, so -o must name a folder")
        paths = [place]
    _infer(executor, arguments.inputs)
    for name, output, path in zip(
        executor.output_names, executor.get_outputs(), paths, strict=True
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, output)
        _show(f"{name}: {output.dtype}{list(output.shape)} -> {path}")


def _bench(arguments: Namespace) -> None:
    executor = _executor(arguments)
    if arguments.inputs:
        _infer(executor, arguments.inputs)
    result = executor.benchmark(
        arguments.repeat, arguments.number, arguments.min_repeat_ms, end_to_end=arguments.end_to_end
    )
    print(result)
