"""Writes a model as the `description` of runtime/native/runtime.h."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from docc.codegen.body import Body
from docc.codegen.loops import Pointer
from docc.codegen.printer import C, print_function
from docc.model import Entry, Model
from docc.model.description import text_of
from docc.runtime.manifest import entries_of, spec_text
from docc.sdfg import Container
from docc.sdfg.dtypes import float64
from docc.sdfg.formulas import in_floats
from docc.sdfg.measured import Measured
from docc.sdfg.scalar import Expr, cast, index, op
from docc.sdfg.symbolic import Size, Symbol, hint

_OTHERS = ", or those of another path"


def write_tables(model: Model, description: Mapping[str, Any], packing: str) -> str:
    """`model` has been through all passes."""
    slots, state = model.slots, model.state
    uses = [
        (weight, slots.of[number][name], name in read)
        for number, entry in enumerate(model.entries)
        for read in [{name for node in entry.sdfg.body for name in node.reads}]
        for name, weight in entry.weights.items()
        if weight not in state
    ]
    read_by_run = {weight for weight, _, is_read in uses if is_read}
    described = entries_of(description)
    faces = {
        entry["name"]: _row(
            _string(description["model_id"]),
            *map(len, (entry["inputs"], entry["outputs"], model.weights)),
            *map(_specs, (entry["inputs"], entry["outputs"])),
            "params",
        )
        for entry in described
    }
    conditions = {entry["name"]: entry["conditions"] for entry in described}
    solvers = [_Solver(entry, f"solve_{n}") for n, entry in enumerate(model.entries)]
    entries = [
        _entry(model, n, faces[entry.name], conditions[entry.name], solvers[n])
        for n, entry in enumerate(model.entries)
    ]
    named = *model.weights, *model.originals
    specs = *description["params"], *description["originals"]
    fields = {
        "interface": faces[model.entries[0].name],
        "packing": _string(packing),
        "params": _array(
            "param_traits",
            (
                _row(
                    int(weight.optional),
                    int(n in read_by_run),
                    int(n in state),
                    weight.capacity,
                    *_rounding(model, n),
                )
                for n, weight in enumerate(model.weights)
            ),
        ),
        "original_count": len(model.originals),
        "buffer_count": slots.count,
        "size_count": len(model.symbols),
        "output_count": sum(len(entry.outputs) for entry in model.entries),
        "paths": _array("entry_tables", entries),
        "entry_count": len(model.paths),
        "first_paths": _array("int32_t", (numbers[0] for numbers in model.paths.values())),
        **_counted(
            "name",
            "param_name",
            [_row(_string(x), n) for n, weight in enumerate(named) for x in weight.names],
        ),
        **_counted("binding", "param_binding", [_row(weight, at) for weight, at, _ in uses]),
        "packed_count": len(slots.packers),
        "packed_bytes": _array("int64_t", (hint(p.outputs[0].bytes) for _, p in slots.packers)),
    }
    return "\n".join(
        [
            '#include "runtime.h"\n#include "docc_math.h"',
            *(solver.source() for solver in solvers),
            f"static const docc_spec params[] = {_row(*map(_spec, specs))};",
            f"const description docc_model = {_fields(fields)};\n",
        ]
    )


def _rounding(model: Model, weight: int) -> tuple[int, str]:
    if (rounding := model.roundings.get(weight)) is None:
        return 0, "0"
    buffers = model.slots.of[len(model.entries) + rounding.rounder].values()
    rows = map(_row, (*rounding.sources, weight), buffers)
    return len(rounding.sources), _array("param_binding", rows)


def _entry(model: Model, number: int, face: str, common: Sequence[str], solver: _Solver) -> str:
    """`common` has the conditions of all paths of its name."""
    entry, slots = model.entries[number], model.slots.of[number]

    def bindings(named: Iterable[tuple[str, Container]]) -> str:
        rows = (
            _row(slots[c.name], _array("int32_t", map(solver.value, c.shape))) for _, c in named
        )
        return _array("tensor_binding", rows)

    sdfg, weights = entry.sdfg, entry.weights
    written = {weights[c.name]: c for c in sdfg.outputs if c.name in weights}

    def state(param: int, old: Container) -> str:
        new = written.get(param)
        buffers = slots[old.name], slots[new.name] if new else -1
        rows = (c.shape[0] if model.weights[param].capacity else 0 for c in (old, new or old))
        return _row(param, *buffers, int(bool(new and new.reuses)), *map(solver.value, rows))

    states = [state(n, c) for c in sdfg.inputs if (n := weights.get(c.name, -1)) in model.state]
    dimensions = [
        _row(_string(d.name), d.input, solver.value(s)) for s, d in entry.dimensions.items()
    ]
    texts = {x: text_of(entry, x) for x in entry.requirements}
    conditions = [
        _row(_string(entry.refusals.get(x) or usual), solver.value(x))
        for x, text in sorted(texts.items(), key=lambda item: item[1] not in common)
        for usual in [f"expected input shapes with {text}" + _OTHERS * (text not in common)]
    ]
    vocabularies = [_row(*pair) for pair in entry.vocabularies.items()]
    measured = [
        _row(output, axis, model.symbols.index(extent))
        for output, (_, container) in enumerate(entry.outputs)
        for axis, extent in enumerate(container.shape)
        if isinstance(extent, Measured)
    ]
    symbols = [_row(model.symbols.index(symbol), solver.value(symbol)) for symbol in sdfg.symbols]
    return _fields(
        {
            "described": _row(_string(entry.name), int(entry.by_name_only), face),
            "next_path": next((n for n in model.paths[entry.name] if n > number), 0),
            "solve": solver.name,
            "inputs": bindings(entry.inputs),
            "outputs": bindings(entry.outputs),
            "first_output": sum(len(other.outputs) for other in model.entries[:number]),
            **_counted("dimension", "dimension", dimensions),
            **_counted("condition", "condition", conditions),
            **_counted("symbol", "symbol_binding", symbols),
            **_counted("state", "state_binding", states),
            **_counted("token_input", "token_input", vocabularies),
            **_counted("measured_extent", "measured_extent", measured),
            "value_count": len(solver.values),
        }
    )


class _Solver:
    """The function that works out all sizes and conditions of an entry from its inputs' extents."""

    def __init__(self, entry: Entry, name: str) -> None:
        self.name, self._entry = name, entry
        self.values: dict[Expr, int] = {}
        self._extents, self._results = (Pointer(x, 0, float64) for x in ("extents", "values"))
        self._starts = [0, *itertools.accumulate(len(c.shape) for _, c in entry.inputs)]

    def value(self, formula: Size | Expr) -> int:
        """Its position among the results."""
        expression = formula if isinstance(formula, Expr) else index(formula)
        lowered = cast(in_floats(expression, self._symbol), float64)
        return self.values.setdefault(lowered, len(self.values))

    def source(self) -> str:
        body = Body(read_only=["extents"])
        for expression, position in self.values.items():
            body.store(self._results.at(position), expression)
        return print_function(body.function(self.name, [self._extents, self._results], "host"), C)

    def _symbol(self, symbol: Symbol) -> Expr:
        if isinstance(symbol, Measured):
            # Outputs get room for the most that it can be.
            return in_floats(index(symbol.most or 0), self._symbol)
        if (shown := self._entry.dimensions.get(symbol)) is None:
            return in_floats(self._entry.derived[symbol], self._symbol)
        # The last start, and so that of `GROWING_STATE`, lies past the extents of the inputs.
        extent = self._extents.at(self._starts[shown.input] + shown.axis)
        return op("floor", (extent - shown.offset) / shown.scale)


def _spec(spec: Mapping[str, Any]) -> str:
    shape = _array("int64_t", (n if isinstance(n, int) else -1 for n in spec["shape"]))
    dtype = f"DOCC_{spec['dtype'].upper()}"
    return _row(_string(spec["name"]), dtype, len(spec["shape"]), shape, _string(spec_text(spec)))


def _specs(specs: Iterable[Mapping[str, Any]]) -> str:
    return _array("docc_spec", map(_spec, specs))


def _string(text: str) -> str:
    """Only letters and digits stand for themselves, so no text can end the literal."""
    escaped = re.sub(rb"[^A-Za-z0-9]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _fields(fields: Mapping[str, object]) -> str:
    return "{\n" + "".join(f"  .{name} = {value},\n" for name, value in fields.items()) + "}"


def _array(c_type: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"(const {c_type}[]){_row(*listed)}" if listed else "0"


def _counted(name: str, c_type: str, rows: Sequence[str]) -> dict[str, object]:
    return {f"{name}_count": len(rows), f"{name}s": _array(c_type, rows)}
