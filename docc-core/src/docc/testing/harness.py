"""Runs an SDFG natively on NumPy arrays, and compares it with the interpreter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from docc.compiler import Compiled, Options, compile_sdfg
from docc.plugins import Target
from docc.sdfg import SDFG, Container, interpret
from docc.sdfg.primitives import Array
from docc.sdfg.symbolic import Symbol, evaluate

Sizes = Mapping[Symbol, int]

_MARGIN = 256
_POISON = 0xFF
"""As a float it is NaN, so that a read of memory that nobody wrote shows in the result."""
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def random_inputs(sdfg: SDFG, sizes: Sizes | None = None, seed: int = 0) -> list[Array]:
    generator = np.random.default_rng(seed)
    arrays = []
    for container in sdfg.inputs:
        shape = [evaluate(extent, sizes or {}) for extent in container.shape]
        values: Array = generator.standard_normal(shape)
        if not container.dtype.is_float:
            values = values > 0 if container.dtype.kind == "bool" else (values * 9).astype(int)
        arrays.append(np.asarray(values).astype(container.dtype.numpy))
    return arrays


def execute(
    sdfg: SDFG,
    compiled: Compiled,
    inputs: Sequence[Array],
    sizes: Sizes | None = None,
    threads: int = 1,
) -> list[Array]:
    """Run `prepare` and `run` on copies. A write beside an argument is an AssertionError."""
    sizes = sizes or {}
    blocks, arrays = [], []
    for container in sdfg.arguments:
        block, array = _laid_out(container, sizes)
        blocks.append(block)
        arrays.append(array)
    for array, values in zip(arrays, inputs, strict=False):
        array[...] = values
    launcher = compiled.load()
    copies = [launcher.allocate(block.nbytes) for block in blocks]
    for copy, block in zip(copies, blocks, strict=True):
        launcher.copy_in(copy.address, block)
    packed = [launcher.allocate(item.bytes) for item in compiled.signature.packed]
    addresses = [copy.address + _MARGIN for copy in copies] + [b.address for b in packed]
    for output, reused in compiled.signature.in_place:
        addresses[output], copies[output] = addresses[reused], copies[reused]
    launcher.prepare(addresses, threads)
    launcher.run(addresses, [sizes[symbol] for symbol in sdfg.symbols], threads)
    for container, block, copy in zip(sdfg.arguments, blocks, copies, strict=True):
        launcher.copy_out(block, copy.address)
        margins = np.concatenate([block[:_MARGIN], block[-_MARGIN:]])
        assert np.all(margins == _POISON), f"memory beside {container.name} was written"
    return arrays[len(inputs) :]


def assert_matches_interpreter(
    sdfg: SDFG,
    target: Target,
    *,
    inputs: Sequence[Array] | None = None,
    sizes: Sizes | None = None,
    threads: Sequence[int] = (1, 3),
    options: Options | None = None,
) -> Compiled:
    """Floats may differ by a few roundings of the largest finite element, and nothing else may."""
    inputs = random_inputs(sdfg, sizes) if inputs is None else inputs
    expected = interpret(sdfg, inputs, sizes)
    compiled = compile_sdfg(sdfg, target, options)
    for count in threads:
        results = execute(sdfg, compiled, inputs, sizes, count)
        for container, got, wanted in zip(sdfg.outputs, results, expected, strict=True):
            message = f"{container.name}, on {count} threads"
            if container.dtype.is_float:
                got, wanted = got.astype(float), wanted.astype(float)
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                allowed = largest * TOLERANCES[container.dtype.name]
                np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed, err_msg=message)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=message)
    return compiled


def _laid_out(container: Container, sizes: Sizes) -> tuple[Array, Array]:
    """A block of memory with margins, and the container's view of it."""
    block = np.full(evaluate(container.bytes, sizes) + 2 * _MARGIN, _POISON, np.uint8)
    shape = [evaluate(extent, sizes) for extent in container.shape]
    strides = [evaluate(step, sizes) * container.dtype.bytes for step in container.layout]
    return block, np.ndarray(shape, container.dtype.numpy, block, _MARGIN, strides)
