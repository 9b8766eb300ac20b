"""From a decoder to one ATen graph, for any number of new tokens and any length of the cache.

`torch.export` would take each size to be at least 2, and give each layer's cache a symbol of its
own. So the decoder is traced directly, with two symbols, and the graph is then tried at 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._export.utils import _compiling_state_context
from torch._ops import OpOverload
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx

from docc.errors import UnsupportedError
from docc.model import Dimension
from docc.model.model import GROWING_STATE
from docc.pytorch.exporting.size_one import size_oblivious
from docc.pytorch.exporting.sizes import DynamicSizes
from docc.pytorch.exporting.slices import GuardedSlices
from docc.pytorch.exporting.sources import Source, parts_of, wrapped
from docc.pytorch.exporting.tracing import Traced, functional_graph, take_size_assertions
from docc.pytorch.generation.decoder import Decoder
from docc.pytorch.lowerings import decompositions, whole_operators

_USUAL_TOKENS, _USUAL_PAST = 32, 256
"""Hints for the cost models."""
_TRIAL = 1, 1, 3
"""The lengths of the pieces on which the graph is tried."""


def trace_decoder(decoder: Decoder, max_length: int) -> Traced:
    """The graph takes the tokens and the cache, and gives the logits and the longer cache."""
    ids = torch.linspace(0, decoder.vocabulary - 1, sum(_TRIAL) + 2)[None, 1:-1].long()
    ids = ids.to(decoder.model.device)
    expected, cache = decoder.run_as_usual(ids)
    sizes, weights = DynamicSizes(), _weights(decoder.model)
    usual = (min(n, max_length // 2) for n in (_USUAL_TOKENS, _USUAL_PAST))
    tokens = sizes.declare(Dimension("tokens", 0, 1), 1, max_length, next(usual))
    past = sizes.declare(Dimension("past", GROWING_STATE, 0), 0, max_length, next(usual))

    def step(ids: Tensor, *rest: Any) -> Any:
        given = {
            id(source.example): x for source, x in zip(weights, rest[len(cache) :], strict=False)
        }
        named = {
            name: wrapped(x, {path: given[id(part)] for path, part in parts_of(x)})
            for name, x in (*decoder.named_parameters(), *decoder.named_buffers())
        }
        with _compiling_state_context(), GuardedSlices():
            return torch.func.functional_call(decoder, named, (ids, *rest[: len(cache)]))

    with compile_lock, size_oblivious():
        with sizes.mode:
            fakes = [sizes.fake(ids).new_empty(1, tokens)]
            fakes += [sizes.fake(x).new_empty(past, *x.shape[1:]) for x in cache]
        names = ["ids", *(f"docc.cache{n}" for n in range(len(cache)))]
        inputs = [Source([name], [], x) for name, x in zip(names, fakes, strict=True)]
        fakes += [sizes.fake(x.example) for x in weights]
        aten, changed = _functional_graph(step, fakes, sizes)
    if min(changed, default=len(inputs)) < len(inputs):
        raise UnsupportedError("it changes the tokens or the cached keys and values in place")
    facts = [*sizes.conditions(), *take_size_assertions(aten, sizes)]
    conditions = list(_conditions(facts, sizes, max_length))
    changed = [position - len(inputs) for position in changed]
    outputs = ["logits", *names[1:]]
    traced = Traced(inputs, weights, sizes, aten, changed, outputs, False, conditions, [])
    _try_in_pieces(traced, ids, [x[:0] for x in cache], expected)
    return traced


def _functional_graph(
    step: Callable[..., Any], fakes: Sequence[Tensor], sizes: DynamicSizes
) -> tuple[fx.GraphModule, list[int]]:
    """Few decoders write to a tensor. The rest are spared AOT autograd, which is twice as slow."""
    with sizes.mode, whole_operators(), _ignore_backend_decomps(), enable_python_dispatcher():
        aten = make_fx(step, decompositions())(*fakes, *sizes.values)
    operators = (node.target for node in aten.graph.nodes if isinstance(node.target, OpOverload))
    if any(operator._schema.is_mutable for operator in operators):
        aten, changed = functional_graph(fx.Interpreter(aten).run, fakes, sizes)
        for node in aten.graph.nodes:
            node.meta.pop("stack_trace", None)  # It shows the interpreter, and not the model.
        return aten, changed
    aten.graph.eliminate_dead_code()
    return aten, []


def _weights(model: torch.nn.Module) -> list[Source]:
    """Tied ones once, under all their names."""
    found: dict[int, Source] = {}
    saved = model.state_dict().keys()
    for listed in (model.named_parameters, model.named_buffers):
        for name, x in listed(remove_duplicate=False):
            for path, part in parts_of(x):
                source = found.setdefault(id(part), Source([], [], part, part, optional=True))
                source.names.append(".".join([name, *path]))
                source.optional &= name not in saved
    return list(found.values())


def _conditions(
    facts: Sequence[sympy.Basic], sizes: DynamicSizes, max_length: int
) -> Iterator[sympy.Basic]:
    """Code asks whether a size is 0 or 1 to take a shortcut. The trial shows that it needs none."""
    tokens, past = sizes.dimensions
    from_two = {s: 2 + sympy.Dummy(integer=True, nonnegative=True) for s in (tokens, past)}
    for fact in dict.fromkeys(facts):
        if fact.xreplace(from_two) is sympy.true:
            continue
        for new, old in ((1, 0), (1, max_length - 1), (max_length, 0)):
            if not fact.xreplace({tokens: sympy.Integer(new), past: sympy.Integer(old)}):
                said = fact.xreplace({s: sympy.Symbol(d.name) for s, d in sizes.dimensions.items()})
                raise UnsupportedError(f"its code takes another path unless {said}")
        yield fact


def _try_in_pieces(traced: Traced, ids: Tensor, cache: Sequence[Tensor], expected: Tensor) -> None:
    """This also finds a model that looks ahead, or that remembers something outside its cache."""
    weights = [source.example for source in traced.weights]
    for piece in ids.split(list(_TRIAL), 1):
        sizes = piece.shape[1], len(cache[0])
        results = fx.Interpreter(traced.aten).run(piece, *cache, *weights, *sizes)
        for position, value in zip(traced.changed, results, strict=False):
            weights[position] = value
        logits, *cache = results[len(traced.changed) :]
    finite = expected.isfinite()
    allowed = 3 * torch.finfo(cache[0].dtype).eps ** 0.5 * expected[finite].norm()
    if not (logits - expected)[finite].norm() <= allowed:  # Nor is a NaN.
        raise UnsupportedError("a prompt in pieces gives other logits than the whole prompt")
