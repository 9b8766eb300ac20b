"""Suites whose cases are parts of one SDFG."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from docc.compiler import Options, compile_sdfg
from docc.ops import Tensor
from docc.plugins import Target
from docc.sdfg import Graph, Role, interpret
from docc.sdfg.dtypes import DType, float32, int64
from docc.sdfg.primitives import Array
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size, Symbol, evaluate, symbol
from docc.testing.conformance.suite import Failures, Suite
from docc.testing.harness import TOLERANCES, execute

Sizes: TypeAlias = Mapping[Symbol, int]
Writer: TypeAlias = Callable[["Draft"], "Tensor | Sequence[Tensor] | None"]
"""Adds one case, and gives its results unless it has made outputs of them itself."""

N, M = symbol("n", hint=37), symbol("m", hint=20)
"""The dynamic sizes. Neither is ever what the hint says."""
_SIZES: list[Sizes] = [{N: 35, M: 17}, {N: 1, M: 1}, {N: 3, M: 130}]


class Draft:
    """The SDFG of some cases, with a way to make up each input."""

    def __init__(self) -> None:
        self.graph = Graph("conformance")
        self._case, self._first = "", 0
        self.makers: list[Callable[[Sizes], Array]] = []
        self.judges: list[tuple[str, Callable[[Array, Array], None]]] = []
        """For each output, its case and what compares it with the interpreter's."""

    def begin(self, case: str) -> None:
        self._case, self._first = case, len(self.makers)

    def input(
        self,
        *shape: Size,
        dtype: DType = float32,
        order: Iterable[int] | None = None,
        strides: tuple[Size, ...] | None = None,
        role: Role = Role.INPUT,
    ) -> Tensor:
        def draw(generator: np.random.Generator, extents: list[int], _: Sizes) -> Any:
            values = generator.standard_normal(extents)
            if dtype.is_float:
                return values
            return values > 0 if dtype.kind == "bool" else np.asarray(values * 9).astype(int)

        return self._declare(dtype, shape, draw, role, strides or dense_strides(shape, order))

    def parameter(self, *shape: Size, dtype: DType = float32) -> Tensor:
        return self.input(*shape, dtype=dtype, role=Role.PARAMETER)

    def indices(self, *shape: Size, below: Size) -> Tensor:
        return self._declare(
            int64, shape, lambda g, extents, sizes: g.integers(evaluate(below, sizes), size=extents)
        )

    def given(self, values: Array, dtype: DType) -> Tensor:
        return self._declare(dtype, values.shape, lambda *_: values)

    def output(
        self,
        tensor: Tensor,
        *,
        order: Iterable[int] | None = None,
        rows: Sequence[str] = (),
        exact: bool = False,
    ) -> None:
        """With `rows`, which name the first dimension, each element is judged by its own size."""
        self.graph.store(tensor.field, Role.OUTPUT, dense_strides(tensor.shape, order))
        tolerance = 0 if exact else TOLERANCES.get(tensor.dtype.name, 0)
        self.judges.append((self._case, partial(_compare, tolerance=tolerance, rows=rows)))

    def _declare(
        self,
        dtype: DType,
        shape: Sequence[Size],
        draw: Callable[[np.random.Generator, list[int], Sizes], Any],
        role: Role = Role.INPUT,
        strides: tuple[Size, ...] | None = None,
    ) -> Tensor:
        # A case gets the same values alone as among others.
        seed = zlib.crc32(self._case.encode()), len(self.makers) - self._first

        def make(sizes: Sizes) -> Array:
            extents = [evaluate(extent, sizes) for extent in shape]
            return np.asarray(draw(np.random.default_rng(seed), extents, sizes)).astype(dtype.numpy)

        self.makers.append(make)
        return Tensor(self.graph, self.graph.declare(dtype, shape, role, strides).field)


class Programs(Suite):
    def __init__(
        self, name: str, writers: Mapping[str, Writer], math: str = "fast", dynamic: bool = False
    ) -> None:
        super().__init__(name, writers)
        self._writers, self._options = writers, Options(math)
        self._sizes: list[Sizes] = _SIZES if dynamic else [{}]

    def _run(self, target: Target, names: Sequence[str]) -> Failures:
        """An error belongs to no one output, so the cases are halved until it has an owner."""
        try:
            return self._run_together(target, names)
        except Exception as error:
            if len(names) == 1:
                return {names[0]: error}
            half = len(names) // 2
            parts = self._run(target, names[:half]) | self._run(target, names[half:])
            return parts or dict.fromkeys(names, error)

    def _run_together(self, target: Target, names: Sequence[str]) -> Failures:
        draft = Draft()
        draft.graph.symbols += self._sizes[0]
        for name in names:
            draft.begin(name)
            given = self._writers[name](draft)
            for tensor in [given] if isinstance(given, Tensor) else given or ():
                draft.output(tensor)
        sdfg = draft.graph.finish()
        compiled = compile_sdfg(sdfg, target, self._options)
        failures: Failures = {}
        for sizes in self._sizes:
            inputs = [make(sizes) for make in draft.makers]
            expected = interpret(sdfg, inputs, sizes)
            for threads in (1, 3) if target.device == "cpu" else (1,):
                results = execute(sdfg, compiled, inputs, sizes, threads)
                for (name, judge), got, wanted in zip(draft.judges, results, expected, strict=True):
                    try:
                        judge(got, wanted)
                    except AssertionError as error:
                        settings = [f"{s} = {n}" for s, n in (*sizes.items(), ("threads", threads))]
                        message = f"with {', '.join(settings)}: {error}"
                        failures.setdefault(name, AssertionError(message))
        return failures


def _compare(got: Array, wanted: Array, tolerance: float, rows: Sequence[str]) -> None:
    """A sum may be off by a few roundings of the largest element. NaN and infinities are exact."""
    with np.errstate(all="ignore"):
        right = (got == wanted) | ((got != got) & (wanted != wanted))
        if tolerance:
            a, b = got.astype(float), wanted.astype(float)
            size = np.where(np.isfinite(b), np.abs(b), 0)
            scale = np.maximum(size, 1e-2) if rows else size.max(initial=0)
            right |= np.abs(a - b) <= tolerance * scale
    if not right.all():
        places = np.argwhere(~right)
        first = tuple(map(int, places[0]))
        named = f" ({', '.join(dict.fromkeys(rows[at[0]] for at in places))})" if rows else ""
        raise AssertionError(
            f"{len(places)} of the {right.size} elements of a {wanted.dtype}{list(right.shape)} "
            f"are wrong{named}. At {list(first)} is {got[first]!s} instead of {wanted[first]!s}."
        )
