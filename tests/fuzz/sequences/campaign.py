"""Runs all the sequences of a model, and shrinks those that fail.

The process that calls `check_model` is a fork server: it has imported PyTorch and docc, but never
sees a model's graphs. Its children play the sequences, so each starts like a new process.
"""

import faulthandler
import gc
import multiprocessing
import os
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace

import torch

import docc.pytorch

from .calls import Fault
from .events import Call, Drawer, NewProcess
from .models import draw_model
from .player import Player, Stage

PATIENCE = 300
"""The seconds after which a sequence counts as hanging."""
MOST_SHRUNK = 2
"""For each model. Its other failures are only counted."""


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    fault: str | None = None
    weights: dict | None = None


def warm_up():
    """Loads once what PyTorch and docc load lazily, on a graph that no model has."""
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    torch._dynamo.config.recompile_limit = 64
    module, x = torch.nn.PReLU(), torch.ones(3)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        torch.compile(module, backend="docc", dynamic=True)(x)
        docc.pytorch.export(module, (x,), folder)
    torch.optim.Adam(module.parameters()).step()
    torch.compiler.reset()
    gc.freeze()  # Or the collector would copy all of PyTorch into each child.


def play(stage, events, weights=None):
    """Plays events that need no new process."""
    stage.counts.clear()
    outcome, event = Outcome(), "the start"
    try:
        with stage.model.mode():
            player = Player(stage, weights)
            for event in events:
                player.play(event)
            event = "the end"
            outcome.weights = player.finish()
    except Fault as fault:
        outcome.fault = f"at {event}:\n{fault}"
    except Exception:
        outcome.fault = f"at {event}:\n{traceback.format_exc(-3)[-2000:]}"
    outcome.counts.update(stage.counts)
    return outcome


def play_in_child(stage, jobs):
    """The outcome of each job. One child plays them all, unless it dies."""
    outcomes = []
    while len(outcomes) < len(jobs):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        if not (child := os.fork()):
            try:
                torch.set_num_threads(stage.model.threads)
                for job in jobs[len(outcomes) :]:
                    faulthandler.dump_traceback_later(PATIENCE, exit=True)
                    sender.send(play(stage, *job))
            finally:
                os._exit(0)
        sender.close()
        try:
            while len(outcomes) < len(jobs):
                outcomes.append(receiver.recv())
        except EOFError:
            outcomes.append(Outcome(fault="the process died or hung"))
        os.waitpid(child, 0)
    return outcomes


def _split(events):
    """The events before a new process, that event or None, and those after it."""
    for place, event in enumerate(events):
        if isinstance(event, NewProcess):
            return events[:place], event, events[place + 1 :]
    return events, None, ()


def run(model, sequences, folder, target):
    """The outcome of each sequence. They start in one process, and share its graphs."""
    parts = list(map(_split, sequences))
    outcomes = play_in_child(Stage(model, folder, target), [(before,) for before, _, _ in parts])
    for outcome, (_, restart, after) in zip(outcomes, parts, strict=True):
        if restart and not outcome.fault:
            stage = Stage(model, folder, target, restart.patches_attention)
            (rest,) = play_in_child(stage, [(after, outcome.weights)])
            outcome.counts += rest.counts + Counter(["new processes"])
            outcome.fault = rest.fault
    return outcomes


def shrink(events, fault_of):
    """Leaves out events, and makes calls plainer, as long as the sequence fails."""
    length = max(len(events) // 2, 1)
    while length:
        for start in reversed(range(0, len(events), length)):
            if fault_of(shorter := events[:start] + events[start + length :]):
                events = shorter
        length //= 2
    for place in range(len(events)):
        for plain in ({"poison": None}, {"layout": "dense", "alias": "none"}):
            if isinstance(call := events[place], Call) and replace(call, **plain) != call:
                plainer = (*events[:place], replace(call, **plain), *events[place + 1 :])
                events = plainer if fault_of(plainer) else events
    return events


def check_model(seed, count, target="openmp"):
    """The counts of the events, and a report on each failure."""
    model, counts, reports = draw_model(seed), Counter(models=1, sequences=count), []
    sequences = list(map(Drawer(model).sequence, range(count)))
    with tempfile.TemporaryDirectory() as folder:

        def fault_of(events):
            return run(model, [events], folder, target)[0].fault

        for number, outcome in enumerate(run(model, sequences, folder, target)):
            counts += outcome.counts + Counter(failed=int(outcome.fault is not None))
            if outcome.fault is None or len(reports) == MOST_SHRUNK:
                continue
            events, title = sequences[number], f"# Sequence {number} of the model of --seed {seed}"
            if fault_of(events):
                fault = fault_of(events := shrink(events, fault_of)) or outcome.fault
            else:
                fault = f"only after the model's earlier sequences, {outcome.fault}"
            reports.append("\n".join(map(str, [title, model, *events, f"FAILS {fault}\n"])))
    return counts, reports
