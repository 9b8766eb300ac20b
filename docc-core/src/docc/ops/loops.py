"""A loop whose number of steps may depend on data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from docc.ops.creation import full
from docc.ops.reductions import reduction
from docc.ops.tensor import Tensor
from docc.sdfg import Container, Graph, Loop, Role
from docc.sdfg.dtypes import boolean, int64
from docc.sdfg.scalar import cast
from docc.sdfg.strides import dense_strides
from docc.sdfg.symbolic import Size, Symbol
from docc.sdfg.terms import free


def most(counts: Tensor) -> Tensor:
    """How many steps serve elements that each need their own number. There may be no elements."""
    return reduction(
        counts, None, False, lambda each: each.fold("max", cast(each.value, int64)), int64
    )


def repeat(
    times: Tensor | Size,
    step: Callable[..., Sequence[Tensor]],
    carried: Sequence[Tensor],
    inputs: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
    in_place: Sequence[int] = (),
) -> list[Tensor]:
    """`carried = step(count, *carried, *inputs, *weights)`, for each count from 0 below `times`.

    The step is a graph of its own, and sees no other tensors. Work on the `weights` alone is done
    once. `in_place` has the positions of those carried tensors of which a step changes only a part.
    """
    graph = carried[0].graph
    limit = times if isinstance(times, Tensor) else full(graph, (), times, int64)
    changing, fixed = [full(graph, (), 0, int64), *carried], [limit, *inputs]
    sizes = (size for x in (*changing, *fixed, *weights) for size in x.shape)
    symbols = {s for size in sizes for s in free(size) if isinstance(s, Symbol)}

    def nested(name: str) -> tuple[Graph, list[Tensor], Tensor]:
        inner = Graph(f"{graph.name}_{name}", sorted(symbols, key=str))
        taken = [inner.declare(x.dtype, x.shape, Role.INPUT) for x in (*changing, *fixed)]
        taken += [inner.declare(x.dtype, x.shape, Role.PARAMETER) for x in weights]
        inner.origin = graph.origin
        tensors = [Tensor(inner, container.field) for container in taken]
        return inner, tensors, tensors.pop(len(changing))

    condition, (count, *_), end = nested("condition")
    condition.store((count < end).field, Role.OUTPUT)

    body, (count, *rest), _ = nested("step")
    results = [body.store(x.field, Role.OUTPUT) for x in (count + 1, *step(count, *rest))]
    for position in in_place:
        new, old = results[1 + position], body.finish().inputs[1 + position]
        body.containers[new.name] = replace(new, reuses=old.name)

    def declared(x: Tensor) -> Container:
        return graph.declare(x.dtype, x.shape, strides=dense_strides(x.shape))

    given = [
        graph.store(x.field, strides=dense_strides(x.shape)) for x in (*changing, *fixed, *weights)
    ]
    last, stepped = ([declared(x) for x in changing] for _ in range(2))
    written = [*last, *stepped, graph.declare(boolean, (), strides=())]
    reads, writes = (tuple(c.name for c in containers) for containers in (given, written))
    graph.add(Loop(reads, writes, condition.finish(), body.finish()))
    return [Tensor(graph, container.field) for container in last[1:]]
