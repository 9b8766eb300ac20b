"""Writes a model's interface as the `description` of runtime/native/runtime.h: data, never code."""

from __future__ import annotations

import re
from collections.abc import Iterable

from docc.exporter.formulas import Dimension, Formula, Value
from docc.exporter.interface import Interface
from docc.runtime.instance import spec_text
from docc.runtime.signature import Signature
from docc.sdfg import Container


def write_tables(interface: Interface, model_id: str, signature: Signature) -> str:
    buffers = {container.name: n for n, container in enumerate(interface.sdfg.arguments)}
    steps, params = _Steps(), interface.params

    def specs(named: Iterable[tuple[str, Container]]) -> str:
        return _array("docc_spec", (_spec(interface, name, c) for name, c in named))

    def bindings(named: Iterable[tuple[str, Container]]) -> str:
        rows = (
            _row(buffers[c.name], _array("int32_t", map(steps.of, interface.shape(c))))
            for _, c in named
        )
        return _array("binding", rows)

    names = [_row(_string(name), n) for n, param in enumerate(params) for name in param.names]
    conditions = [_row(_string(str(c)), steps.of(c)) for c in interface.requirements()]
    dimensions = [_row(_string(d.name), d.input, steps.of(d)) for d in interface.dimensions]
    symbols = [steps.of(interface.symbols[symbol]) for symbol in interface.sdfg.symbols]
    places = [(buffers[param.container.name], param.optional) for param in params]
    fields = {
        "interface": _row(
            _string(model_id),
            *map(len, (interface.inputs, interface.outputs, params)),
            specs(interface.inputs),
            specs(interface.outputs),
            specs((param.names[0], param.container) for param in params),
        ),
        "inputs": bindings(interface.inputs),
        "outputs": bindings(interface.outputs),
        "params": _array(
            "param_binding",
            (_row(at, int(optional), int(at not in signature.unused)) for at, optional in places),
        ),
        "packed_count": len(signature.packed),
        "packed_bytes": _array("int64_t", (packed.bytes for packed in signature.packed)),
    }
    for kind, c_type, rows in (
        ("name", "param_name", names),
        ("dimension", "dimension", dimensions),
        ("condition", "condition", conditions),
        ("symbol", "int32_t", symbols),
        ("step", "size_step", steps.rows),
    ):
        fields |= {f"{kind}_count": len(rows), f"{kind}s": _array(c_type, rows)}
    body = "".join(f"  .{name} = {value},\n" for name, value in fields.items())
    return f"static const description model = {{\n{body}}};\n"


class _Steps:
    """Formulas as one list of steps, each after its operands."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}

    def of(self, value: Value) -> int:
        match value:
            case Dimension():
                shown = self._add("EXTENT", value.input, value.axis)
                less_offset = self._add("ADD", shown, self.of(-value.offset))
                return self._add("FLOORDIV", less_offset, self.of(value.scale))
            case Formula(operation, operands):
                return self._add(operation.upper(), self.of(operands[0]), self.of(operands[-1]))
        return self._add("NUMBER", 0, 0, float(value).hex())

    def _add(self, *fields: object) -> int:
        return self.rows.setdefault(_row(*fields), len(self.rows))


def _spec(interface: Interface, name: str, container: Container) -> str:
    spec = interface.spec(name, container)
    shape = _array("int64_t", (n if isinstance(n, int) else -1 for n in spec["shape"]))
    dtype = f"DOCC_{container.dtype.name.upper()}"
    return _row(_string(name), dtype, len(container.shape), shape, _string(spec_text(spec)))


def _string(text: str) -> str:
    """Only letters and digits stand for themselves, so no text can end the literal."""
    escaped = re.sub(rb"[^A-Za-z0-9]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _array(c_type: str, items: Iterable[object]) -> str:
    listed = list(items)
    return f"(const {c_type}[]){_row(*listed)}" if listed else "0"
