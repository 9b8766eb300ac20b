"""A slice of the fuzzer of sequences, and proof that it notices stale weights and wrong values."""

import copy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from .sequences import events
from .sequences.campaign import play, shrink
from .sequences.events import Call, Drawer, Edit
from .sequences.models import draw_model
from .sequences.player import Stage

CALL = Call("compile", 3, 7)


def test_random_sequences():
    command = [sys.executable, "-m", "tests.fuzz.sequences", "--sequences=200", "--per-model=40"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    happened = {line.split(maxsplit=1)[1] for line in done.stdout.splitlines()}
    assert happened >= {
        *(f"edit: {kind}" for kind in (*events.EDITS, *events.OPTIMISERS)),
        *(f"edit: through {kind}" for kind in events.ALIASES),
        *(f"move: {kind}" for kind in events.MOVES),
        *("new processes", "graphs from the cache", "call export: all"),
        *("call compile: forward changes an input", "call compile: forward changes a buffer"),
    }


class Eager(Stage):
    """Runs `spoil(module)` in docc's place."""

    def __init__(self, spoil):
        source = (
            "class Net(nn.Linear):\n"
            "    def __init__(self): super().__init__(4, 4)\n"
            "    def forward(self, x, y): return (super().forward(x + y),)\n"
        )
        plain = {"shape": ("batch", "length", 4), "traits": frozenset(), "inference": False}
        super().__init__(replace(draw_model(0), source=source, **plain), "unused")
        self.compile, self.exported = spoil, None


def statements():
    def spelled(template):
        return events.spelled(template, "weight", (1, 2))

    for kind, template in (events.EDITS | events.OPTIMISERS).items():
        yield pytest.param("", spelled(template), id=kind)
    for kind, template in events.ALIASES.items():
        yield pytest.param(f"alias = {spelled(template)}", "alias[1] += 1", id=kind)
    yield pytest.param(events.MOVES["shared memory"], spelled(events.IN_CHILD), id="in a child")


@pytest.mark.parametrize(("before", "edit"), list(statements()))
def test_each_edit_exposes_stale_weights(before, edit):
    sequence = Edit("take", before), CALL, Edit("edit", edit), CALL
    assert play(Eager(lambda module: module), sequence).fault is None
    assert "result 0 has" in play(Eager(copy.deepcopy), sequence).fault


def test_a_sequence_that_fails_is_shrunk():
    stage = Eager(copy.deepcopy)
    sequence = Drawer(stage.model).sequence(1)
    first, *edits, last = shrink(sequence, lambda shorter: play(stage, shorter).fault)
    assert isinstance(first, Call) and isinstance(last, Call) and 0 < len(edits) <= 2
    assert len(sequence) > 8


@pytest.mark.parametrize("poison", events.POISONS)
def test_a_poison_that_spreads_is_noticed(poison):
    def spreading(module):
        return lambda x, y: (module(x, y)[0] + (x.sum() * 2) * 0,)

    assert play(Eager(spreading), [CALL]).fault is None
    assert "result 0 has [nan" in play(Eager(spreading), [replace(CALL, poison=poison)]).fault


def test_a_changed_input_is_noticed():
    def careless(module):
        return lambda x, y: module(x.add_(y), torch.zeros_like(y))

    assert "after the call, input 0" in play(Eager(careless), [CALL]).fault
