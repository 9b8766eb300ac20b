"""Draws the sequences of events for a model."""

import random
from dataclasses import dataclass

import torch

from .edits import CHANGE


@dataclass(frozen=True)
class Edit:
    """A statement about `model` and `aliases`, which may use the functions of edits.py."""

    kind: str
    statement: str

    def __str__(self):
        return self.statement


@dataclass(frozen=True)
class Call:
    through: str
    """"compile" or "export"."""
    batch: int
    length: int
    layout: str = "dense"
    alias: str = "none"
    poison: float | None = None
    """Takes the place of one element of the first input."""
    seed: int = 0


@dataclass(frozen=True)
class Ship:
    """Gives the model's present weights to the export."""

    by: str


@dataclass(frozen=True)
class NewProcess:
    """The later events happen in a new process, on the same cache and with the same weights."""

    patches_attention: bool


POISONS = [float("nan"), float("inf"), -float("inf"), -3.4e38]
SHIPPING = {"tensors": 8, "arrays": 8, "file": 8, "bytes": 8, "pickle": 4, "exporting again": 0.3}

# In these, `$` is a weight, NAME its name, and AT the index of a row or of one element.
EDITS = {
    "in place": f"$[AT] += {CHANGE}",
    ".data": f"$.data[AT] += {CHANGE}",
    "rows swapped": "$.data.copy_($.flip(0) if $.dim() else $ + 1)",
    "NumPy": f"$.detach().numpy()[AT] += {CHANGE}",
    "DLPack": f"torch.from_dlpack($.detach())[AT] += {CHANGE}",
    "in inference mode": f"with torch.inference_mode(): $[AT] += {CHANGE}",
    "load_state_dict": "model.load_state_dict(edited_state(model, NAME, AT))",
    "assigned state": "model.load_state_dict(edited_state(model, NAME, AT), assign=True)",
    "load_state_dict in inference mode": (
        "with torch.inference_mode(): model.load_state_dict(edited_state(model, NAME, AT))"
    ),
    "replaced": f"replace(model, NAME, $ + {CHANGE})",
    "new .data": f"$.data = $ + {CHANGE}",
}
OPTIMISERS = {
    "fused Adam": "step(model, NAME, AT, 'Adam', fused=True)",
    "fused SGD": "step(model, NAME, AT, 'SGD', fused=True)",
    "fused Adagrad": "step(model, NAME, AT, 'Adagrad', fused=True)",
    "foreach Adam": "step(model, NAME, AT, 'Adam', foreach=True)",
}
ALIASES = {
    "a .data alias": "$.data",
    "a NumPy alias": "$.detach().numpy()",
    "a DLPack alias": "torch.from_dlpack($.detach())",
    "a DLPack alias in NumPy": "np.from_dlpack($.detach())",
    "NumPy's own memory": "move_to_numpy(model, NAME)",
    "a shared file": "move_to_shared_file(model, NAME)",
    "a flat vector": "flatten(model)",
}
MOVES = {
    # `share_memory` frees the memory that earlier arrays point to.
    "shared memory": "aliases.clear(); model.share_memory()",
    "a mapped checkpoint": "map_checkpoint(model)",
    "mapped safetensors": "map_safetensors(model)",
    "a copy of the model": "model = copy.deepcopy(model)",
    "half precision and back": "model.half().float()",
}
IN_CHILD = "edit_in_child($, AT)"


def spelled(template, name, index):
    path = "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split("."))
    statement = template.replace("$", f"model{path}")
    return statement.replace("NAME", repr(name)).replace("AT", repr(index))


class Drawer:
    def __init__(self, model):
        self.model, module = model, model.build()
        weights = {k: x for k, x in module.state_dict().items() if x.dtype is torch.float32}
        self.shapes = {name: tuple(x.shape) for name, x in weights.items()}
        self.parameters = dict(module.named_parameters())

    def sequence(self, number):
        self.rng = rng = random.Random(f"sequence {self.model.seed} {number}")
        self.aliases, self.is_shared = {}, False
        # Some aliases are older than the first call.
        events = [rng.choice([self._alias, self._alias, self._move])() for _ in range(number % 3)]
        events.append(self._call("compile"))
        rounds = rng.randint(3, 6)
        restart = rng.randrange(rounds - 2, rounds) if number % 20 == 7 else None
        for turn in range(rounds):
            if turn == restart:
                self.aliases, self.is_shared = {}, False
                events.append(NewProcess("attention" in self.model.traits and rng.random() < 0.5))
            events += [self._change() for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3]))]
            events.append(self._call("compile"))
            if rng.random() < 0.25:
                events += [*self._shipping(), self._call("export")]
        return tuple(events)

    def _call(self, through):
        rng, forms = self.rng, self.model.forms
        form = forms[0] if rng.random() < 0.4 else rng.choice(forms)
        batch = rng.randint(2, 6) if form.batch is None else form.batch
        # With these a graph serves one size only.
        is_fixed = "mutation" in self.model.traits and form.alias != "none"
        sizes = (3, 7) if is_fixed else (batch, rng.randint(5, 15))
        poison = rng.choice(POISONS) if batch and rng.random() < 0.15 else None
        return Call(through, *sizes, form.layout, form.alias, poison, rng.randrange(1000))

    def _shipping(self):
        if self.rng.random() < 0.3:
            return []
        # An edit after the weights were loaded must not reach the export.
        later = [self._change()] if self.rng.random() < 0.5 else []
        return [Ship(*self.rng.choices([*SHIPPING], SHIPPING.values())), *later]

    def _change(self):
        choices = {self._edit: 5, self._step: 1.5, self._alias: 2, self._move: 1}
        if self.aliases:
            choices |= {self._write: 8, self._drop: 1}
        if self.is_shared:
            choices[self._edit_in_child] = 3
        return self.rng.choices([*choices], choices.values())[0]()

    def _index(self, shape):
        return tuple(self.rng.randrange(n) for n in shape[: self.rng.choice([1, len(shape)])])

    def _one_of(self, table, names):
        kind, name = self.rng.choice([*table]), self.rng.choice([*names])
        return kind, name, spelled(table[kind], name, self._index(self.shapes[name]))

    def _edit(self):
        kind, _, statement = self._one_of(EDITS, self.shapes)
        return Edit(f"edit: {kind}", statement)

    def _step(self):
        kind, _, statement = self._one_of(OPTIMISERS, self.parameters)
        return Edit(f"edit: {kind}", statement)

    def _edit_in_child(self):
        _, _, statement = self._one_of({"": IN_CHILD}, self.shapes)
        return Edit("edit: shared memory, by another process", statement)

    def _move(self):
        kind = self.rng.choice([*MOVES])
        self.is_shared = kind == "shared memory"
        if self.is_shared:
            self.aliases = {}
        return Edit(f"move: {kind}", MOVES[kind])

    def _alias(self):
        kind, name, expression = self._one_of(ALIASES, self.shapes)
        count = sum(x.numel() for x in self.parameters.values())
        key = max(self.aliases, default=-1) + 1
        self.aliases[key] = kind, (count,) if kind == "a flat vector" else self.shapes[name]
        return Edit(f"take: {kind}", f"aliases[{key}] = {expression}")

    def _write(self):
        key, (kind, shape) = self.rng.choice([*self.aliases.items()])
        return Edit(f"edit: through {kind}", f"aliases[{key}][{self._index(shape)}] += {CHANGE}")

    def _drop(self):
        del self.aliases[key := self.rng.choice([*self.aliases])]
        return Edit("drop an alias", f"del aliases[{key}]")
