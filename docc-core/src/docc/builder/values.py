"""A graph as it was written down. Shapes may still be unknown, so no operator has run yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from docc.builder.operators import Operator
from docc.sdfg import Shape
from docc.sdfg.dtypes import DType

if TYPE_CHECKING:
    from docc.builder.builder import Builder


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    shape: Shape | None
    dtype: DType


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    operator: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]


def _method(name: str, reflected: bool = False) -> Callable[..., Value]:
    def method(value: Value, *others: object) -> Value:
        operands = (*others, value) if reflected else (value, *others)
        result: Value = getattr(value.builder, name)(*operands)
        return result

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor of a Builder's graph."""

    builder: Builder
    source: Input | Step
    label: str
    part: int | None = None
    """Which of its step's results it is, if there are several."""

    __array_ufunc__ = None  # So that `np.float32(2) * value` comes here.

    def __repr__(self) -> str:
        return self.label

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth until its graph runs; use where()")

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __matmul__, __neg__, __abs__ = _method("matmul"), _method("neg"), _method("absolute")
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __lshift__, __rlshift__ = _method("shift_left"), _method("shift_left", reflected=True)
    __rshift__, __rrshift__ = _method("shift_right"), _method("shift_right", reflected=True)
    __invert__ = _method("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments, with `change` applied to all that is no list, tuple or dict."""
    if isinstance(tree, dict):
        return {key: mapped(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [mapped(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def leaves(tree: Any) -> Iterator[Any]:
    found: list[Any] = []
    mapped(tree, found.append)
    return iter(found)
