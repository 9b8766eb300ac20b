"""From a model to a library in the cache.

The passes and the code generator are imported where they run, since a cache hit needs neither.
"""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from docc.compiler.cache import Files, cached
from docc.compiler.debug import Debugger
from docc.compiler.keys import digest
from docc.compiler.linking import native_units, runtime_units
from docc.compiler.options import Options
from docc.compiler.progress import progress, stage
from docc.errors import DoccWarning
from docc.model import Entry, Model
from docc.model.storing import with_rounded_weights
from docc.passes import implement
from docc.passes.implement import Chooser, Plan, Site
from docc.passes.prepare import split_prepare
from docc.plugins.registry import registry
from docc.plugins.target import Target
from docc.runtime.launcher import Launcher
from docc.runtime.manifest import Manifest
from docc.runtime.signature import Packed, Signature
from docc.sdfg import SDFG, Library, verify
from docc.sdfg.dtypes import int8, uint8
from docc.sdfg.operations import GroupedMatmul, IntegerProduct
from docc.sdfg.symbolic import hint

if TYPE_CHECKING:
    from docc.codegen.host import Module
    from docc.passes.pipeline import Observer, Pass

_log = logging.getLogger("docc")


@dataclass(frozen=True)
class Compiled:
    target: Target
    files: Files = field(repr=False)
    signature: Signature
    cache_hit: bool

    @property
    def library(self) -> bytes:
        return self.files["library.so"]

    @property
    def sdfg(self) -> str:
        """The listing after all passes: `run`, and then what `prepare` computes."""
        return self.files["sdfg.txt"].decode()

    @property
    def source(self) -> str:
        return self.files["source.txt"].decode()

    def load(self, device_index: int = 0) -> Launcher:
        return Launcher(self.library, self.signature, device_index)


@dataclass(frozen=True)
class Lowered:
    """A model after all passes, and its loop IR."""

    model: Model
    module: Module

    @property
    def listing(self) -> str:
        sdfgs = *(entry.sdfg for entry in self.model.entries), *self.model.rounders
        return "\n".join(map(repr, sdfgs))


def compile_sdfg(sdfg: SDFG, target: Target, options: Options | None = None) -> Compiled:
    """For a caller that launches the library on buffers of its own."""
    return compile_model(Model.of(sdfg), target, options, None)


def compile_model(
    model: Model, target: Target, options: Options | None, description: Manifest | None
) -> Compiled:
    """Build the model for `target`, unless the cache has it. Weights play no part in either.

    With the model's `description`, the library checks calls and can own weights and sessions.
    """
    options = options or Options()
    identity = description["model_id"] if description else repr(model.entries[0].sdfg)
    key = digest(identity, repr(options), target.name, target.fingerprint())
    debugger = Debugger(f"{model.name}-{key[:8]}")

    def fill(draft: Path) -> None:
        _build(_lower(model, target, options, debugger), target, description, draft)

    with progress(f"compiling {model.name}", "waiting for the cache"):
        compiled = _opened(target, *cached(key, fill))
        if debugger.dumps and compiled.cache_hit:
            _lower(model, target, options, debugger)
    if debugger.dumps:
        debugger.finish(compiled.source)
    return compiled


def round_ahead(model: Model, options: Options) -> Model:
    """For an export: a model that holds its weights rounded, for any target.

    One that has arrived quantised keeps the floats that it reads, and loses those that it does not.
    """
    from docc.passes.pipeline import pipeline, run_passes

    def planning(sdfg: SDFG) -> SDFG:
        raise AssertionError("no target is known yet")

    def observe(name: str, *_: object) -> None:
        stage(f"optimising, after {name}")

    passes = pipeline(planning, list, options.math == "fast", options.quantize)
    portable = passes[: passes.index(planning)]
    if not options.quantize and not any(w.dtype in (int8, uint8) for w in model.weights):
        return model
    with progress(f"quantising {model.name}", ""):
        optimised = model.with_sdfgs(lambda sdfg: run_passes(sdfg, portable, observe))
        if not options.quantize and not any(map(_multiplies_integers, optimised.entries)):
            return model
        rounded = with_rounded_weights(optimised, keeps_floats=not options.quantize)
    return rounded if rounded.originals else model


def _multiplies_integers(entry: Entry) -> bool:
    operations = (node.operation for node in entry.sdfg.body if isinstance(node, Library))
    return any(isinstance(x, GroupedMatmul | IntegerProduct) for x in operations)


def compile_for_report(sdfg: SDFG, target: Target, options: Options) -> tuple[Compiled, Lowered]:
    """Like `compile_sdfg`, but the passes always run, and their result is the library's key.

    An entry of `compile_sdfg` serves all graphs that compute the same, whatever their origins and
    the hints of their symbols. Nothing kept in one could describe this graph in particular.
    """
    with progress(f"compiling {sdfg.name}", ""):
        lowered = _lower(Model.of(sdfg), target, options, Debugger(sdfg.name, may_dump=False))
        hints = [symbol.hint for symbol in sdfg.symbols]
        key = digest("lowered", lowered.listing, repr(hints), target.name, target.fingerprint())
        entry = cached(key, lambda draft: _build(lowered, target, None, draft))
    return _opened(target, *entry), lowered


def _lower(model: Model, target: Target, options: Options, debugger: Debugger) -> Lowered:
    from docc.passes.pipeline import run_passes

    def observe(name: str, result: SDFG, seconds: float) -> None:
        _log.debug("%s: %s took %.3f s", result.name, name, seconds)
        stage(f"optimising, after {name}")
        debugger.after_pass(name, result)
        registry().call("docc_after_pass", target, name=name, sdfg=result, seconds=seconds)

    def optimised(sdfg: SDFG) -> SDFG:
        verify(sdfg)
        debugger.after_pass("imported", sdfg)
        return run_passes(sdfg, passes, observe)

    stage("optimising")
    choose = _tuner(target, options) if options.tune else implement.cheapest
    passes = _passes(target, options, choose, is_rounded=bool(model.originals))
    unsplit = [step for step in passes if step is not split_prepare]
    rounders = [run_passes(rounder, unsplit, lambda *_: None) for rounder in model.rounders]
    lowered = _scheduled(replace(model.with_sdfgs(optimised), rounders=rounders), target)
    if debugger.dumps:
        debugger.dump("run-and-prepare.txt", lowered.listing)
    return lowered


def _tuner(target: Target, options: Options) -> Chooser:
    if target.device != "cpu":
        message = f"tune=True times CPU targets only. {target.name!r} keeps to its cost model."
        warnings.warn(message, DoccWarning, stacklevel=3)
        return implement.cheapest
    from docc.compiler.tuning import Tuner

    def build_trial(sdfg: SDFG, choose: Chooser, way: str) -> Compiled:
        def fill(draft: Path) -> None:
            result = optimise(sdfg, target, options.math == "fast", choose, lambda *_: None)
            _build(_scheduled(Model.of(result), target), target, None, draft)

        key = digest(repr(sdfg), options.math, way, target.name, target.fingerprint())
        return _opened(target, *cached(key, fill))

    return Tuner(target, build_trial).choose


def _opened(target: Target, files: Files, cache_hit: bool) -> Compiled:
    signature = Signature.from_json(json.loads(files["signature.json"]))
    return Compiled(target, files, signature, cache_hit)


def optimise(
    sdfg: SDFG, target: Target, fast_math: bool, choose: Chooser, observe: Observer
) -> SDFG:
    from docc.passes.pipeline import run_passes

    options = Options("fast" if fast_math else "strict")
    return run_passes(sdfg, _passes(target, options, choose), observe)


def _passes(
    target: Target, options: Options, choose: Chooser, is_rounded: bool = False
) -> list[Pass]:
    """A model that `is_rounded` has been through the first of them, in `round_ahead`."""
    from docc.passes.pipeline import pipeline

    fast_math = options.math == "fast"

    def planner(site: Site) -> list[Plan]:
        return registry().call("docc_plans", target, site=site)

    def implement_library_nodes(sdfg: SDFG) -> SDFG:
        return implement.implement_library_nodes(sdfg, planner, choose, fast_math)

    def for_target(passes: list[Pass]) -> list[Pass]:
        return target.pipeline(passes[passes.index(implement_library_nodes) if is_rounded else 0 :])

    return pipeline(implement_library_nodes, for_target, fast_math, options.quantize)


def _scheduled(model: Model, target: Target) -> Lowered:
    from docc.codegen.host import Module

    return Lowered(model, Module(model, target.scheduler))


def _build(lowered: Lowered, target: Target, description: Manifest | None, folder: Path) -> None:
    stage("building kernels")
    model = lowered.model
    whose = digest(target.name, target.fingerprint())
    recipes = [digest(recipe, whose) for recipe in model.slots.recipes]
    tables = None
    if description is not None:
        from docc.compiler.tables import write_tables

        tables = write_tables(
            model, description, digest(description["model_id"], lowered.listing, *recipes)
        )
    linked = [*runtime_units(tables, target), *native_units(model, target)]
    source = target.build(lowered.module, folder / "library.so", linked)
    signature = json.dumps(_signature(lowered, recipes), default=vars)
    (folder / "signature.json").write_text(signature, "utf-8")
    (folder / "sdfg.txt").write_text(lowered.listing, "utf-8")
    (folder / "source.txt").write_text(source, "utf-8")


def _signature(lowered: Lowered, recipes: Sequence[str]) -> Signature:
    sdfg, slots, module = lowered.model.entries[0].sdfg, lowered.model.slots, lowered.module
    places = slots.of[0]
    packed = tuple(
        Packed(hint(packer.outputs[0].bytes), tuple(places[c.name] for c in packer.inputs), text)
        for (entry, packer), text in zip(slots.packers, recipes, strict=True)
        if entry == 0
    )
    read = {name for node in sdfg.body for name in node.reads}
    unused = tuple(places[c.name] for c in sdfg.inputs if c.name not in read)
    in_place = tuple((places[c.name], places[c.reuses]) for c in sdfg.outputs if c.reuses)
    return Signature(packed, unused, in_place, module.kernels, module.extern_buffers)
