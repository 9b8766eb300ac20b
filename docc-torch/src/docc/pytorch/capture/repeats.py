"""The ATen graph of a model whose layers repeat, for which each distinct call is traced only once.

AOT autograd runs every node of Dynamo's graph twice, at about a millisecond for each operator. But
what a call decomposes into depends only on its function, its literals, and the types and layouts
of its operands. So the first call of each kind is traced by itself, and the others get a copy.

This gives up on any graph that needs more than that: one that changes a setting, an input or a
tensor that has other views, or returns a view of an input.
"""

from __future__ import annotations

import logging
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, cast

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import (
    extract_val,
    get_proxy_mode,
    make_fx,
    track_tensor,
    track_tensor_tree,
)
from torch.fx.node import map_aggregate

from docc.pytorch.capture.identity import Speller, example
from docc.pytorch.lowerings import decompositions, whole_operators
from docc.pytorch.translate.layouts import is_dense
from docc.pytorch.translate.sizes import Sizes

_LEAST_REPEATS = 2
"""Calls for each distinct one. With fewer, tracing them apart takes longer than it saves."""
_WITHOUT_RESULT = operator.setitem, torch._C._log_api_usage_once
"""Other calls that give nothing may change a setting."""


class _Entangled(Exception):
    """The calls cannot be traced apart."""


@dataclass(frozen=True)
class _Template:
    """One call in ATen operators, in a graph that serves only to be copied from."""

    operands: list[fx.Node]
    body: list[fx.Node]
    outputs: tuple[Any, ...]
    """The result, and then each operand as the call leaves it."""


def decompose_repeats(module: fx.GraphModule) -> fx.GraphModule | None:
    """What AOT autograd would give for a graph that has an identity, if that is quicker so."""
    if not (_is_plain(module.graph) and _repeats(module.graph)):
        return None
    stitcher = _Stitcher(Sizes([*map(example, module.graph.find_nodes(op="placeholder"))]))
    try:
        (fake_mode,) = _fake_modes(module.graph)
        whole = whole_operators(for_aot_autograd=False)
        with whole, enable_python_dispatcher(), fake_mode, stitcher.functional_mode:
            templates = make_fx(lambda: stitcher.add_all(module.graph), decompositions())()
    except Exception as error:  # If the model is at fault, AOT autograd says so in its own words.
        logging.getLogger("docc").debug("the graph is traced whole, because of %r", error)
        return None
    stitcher.graph.eliminate_dead_code()
    return _LazyGraphModule(templates, stitcher.graph)  # Nobody runs it, so it needs no code.


def _is_plain(graph: fx.Graph) -> bool:
    """Whether all values are tensors and sizes, and no gradients are wanted."""
    *nodes, _ = graph.nodes
    results = [example(node) for node in nodes if node.target not in _WITHOUT_RESULT]
    return all(result is not None for result in results) and all(
        isinstance(x, int | torch.SymInt | None)
        or (isinstance(x, FakeTensor) and not (x.requires_grad and torch.is_grad_enabled()))
        for result in results
        for x in _leaves(result)
    )


def _fake_modes(graph: fx.Graph) -> set[Any]:
    return {x.fake_mode for x in map(example, graph.nodes) if isinstance(x, FakeTensor)}


def _repeats(graph: fx.Graph) -> bool:
    """An estimate, which tells calls apart by their results."""
    speller = Speller()
    calls = [(x.target, speller.value(example(x))) for x in graph.nodes if x.op.startswith("call")]
    return len(calls) >= _LEAST_REPEATS * len(set(calls)) > 0


class _Stitcher:
    def __init__(self, sizes: Sizes) -> None:
        self.graph, self.functional_mode = fx.Graph(), FunctionalTensorMode()
        self._sizes, self._speller = sizes, Speller()
        self._templates: dict[object, _Template] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        """The latest of each node of a template. One may read a size off another's tensor."""
        self._values: dict[fx.Node, Any] = {}
        """For each of Dynamo's nodes so far, an ATen node or a sequence of them."""
        self._sharers: dict[int, list[fx.Node]] = defaultdict(list)
        """Dynamo's nodes so far, by the storage of their tensors."""

    def add_all(self, dynamo: fx.Graph) -> None:
        *nodes, output = dynamo.nodes
        for node in nodes:
            if node.op == "placeholder":
                self._values[node] = self.graph.placeholder(node.name)
                self._values[node].meta["val"] = extract_val(example(node))
            else:
                self._values[node] = self._call(node)
            for storage in _storages(node):
                self._sharers[storage].append(node)
        if any(map(self._views_an_input, output.all_input_nodes)):
            raise _Entangled("an output that views an input")
        self.graph.output(fx.map_arg(output.args[0], self._values.__getitem__))

    def _call(self, node: fx.Node) -> Any:
        arguments = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        sources = {
            x: source
            for source in node.all_input_nodes
            for x in _leaves(self._values[source])
            if isinstance(x, fx.Node)
        }
        # Which operands are one matters too: attention asks whether its query is its key.
        spelt = {
            x: f"{n} {self._spelt(x)} {_wants_gradient(source)}"
            for n, (x, source) in enumerate(sources.items())
        }
        kind = node.target, self._speller.value(fx.map_arg(arguments, spelt.__getitem__))
        if kind not in self._templates:
            self._templates[kind] = self._trace(node, arguments, sources)
        result, *after = self._copy(self._templates[kind], list(sources))
        for old, new in zip(sources, after, strict=True):
            if new is not old and isinstance(old.meta["val"], FakeTensor):
                self._overwrite([x for x in node.all_input_nodes if self._values[x] is old], new)
        return result

    def _trace(self, node: fx.Node, arguments: Any, sources: dict[fx.Node, fx.Node]) -> _Template:
        """`sources` has the operands among the `arguments`, each with Dynamo's node for it."""
        tracer = cast(Any, get_proxy_mode()).tracer
        start = next(iter(reversed(tracer.graph.nodes)), None)

        def stand_in(operand: fx.Node) -> tuple[Any, fx.Node]:
            value = extract_val(operand.meta["val"])
            proxy = tracer.create_proxy("placeholder", f"x{len(tracer.graph.nodes)}", (), {})
            if isinstance(value, FakeTensor):
                value.requires_grad_(_wants_gradient(sources[operand]))
                track_tensor(value, proxy, constant=None, tracer=tracer)
            else:
                track_tensor_tree(value, proxy, constant=None, tracer=tracer)
            return value, proxy.node

        def call(*operands: Any) -> tuple[Any, ...]:
            args, kwargs = fx.map_arg(arguments, dict(zip(sources, operands, strict=True)).get)
            result = getattr(fx.Interpreter, node.op)(None, node.target, args, kwargs)
            return tuple(result) if isinstance(result, tuple | list) else result, *operands

        def traced(x: Any) -> Any:
            if not isinstance(x, torch.Tensor | torch.SymInt):
                return x
            return tracer.unwrap_proxy(x).node

        pairs = list(map(stand_in, sources))
        values = dispatch_functionalize(call, self.functional_mode)(*(x for x, _ in pairs))
        outputs = map_aggregate(values, traced)
        added = takewhile(lambda x: x is not start, reversed(tracer.graph.nodes))
        body = [x for x in added if x.op != "placeholder"][::-1]
        return _Template([x for _, x in pairs], body, outputs)

    def _copy(self, template: _Template, operands: list[fx.Node]) -> Any:
        copies = self._copies
        copies.update(zip(template.operands, operands, strict=True))
        for node in template.body:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)
            copies[node].meta = node.meta
        return fx.map_arg(template.outputs, copies.__getitem__)

    def _overwrite(self, candidates: list[fx.Node], new: fx.Node) -> None:
        """A decomposition may give its operand back, and so one ATen node stand for two tensors."""
        if len({id(example(x)) for x in candidates}) != 1:
            raise _Entangled("a write to one of several tensors")
        written = candidates[0]
        if self._views_an_input(written) or self._spelt(new) != self._spelt(self._values[written]):
            raise _Entangled("a write to an input, or one that changes a layout")
        tensor = example(written)
        if not is_dense(self._sizes.shape(tensor.shape), self._sizes.shape(tensor.stride())):
            raise _Entangled("a write to a tensor whose elements may overlap")
        (storage,) = _storages(written)
        for sharer in self._sharers[storage]:
            if example(sharer) is tensor:
                self._values[sharer] = new
            elif any(user not in self._values for user in sharer.users):
                raise _Entangled("a write to a tensor that has another view")

    def _views_an_input(self, node: fx.Node) -> bool:
        return any(self._sharers[storage][0].op == "placeholder" for storage in _storages(node))

    def _spelt(self, node: fx.Node) -> str:
        """The copies of a node share its `meta`."""
        if "docc_spelt" not in node.meta:
            node.meta["docc_spelt"] = self._speller.value(node.meta["val"])
        return str(node.meta["docc_spelt"])


def _wants_gradient(node: fx.Node) -> bool:
    """Even with gradients off, `matmul` chooses its form by this."""
    return getattr(example(node), "requires_grad", False)


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _storages(node: fx.Node) -> set[int]:
    return {x.untyped_storage()._cdata for x in _leaves(example(node)) if isinstance(x, FakeTensor)}
