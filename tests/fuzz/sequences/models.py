"""Draws small models as Python source, each with the few forms in which it will be called.

Each form of a call costs a compilation. So a model has only a few, and many sequences share them.
"""

import functools
import random
from dataclasses import dataclass
from textwrap import indent

import torch
from torch import nn


@dataclass(frozen=True)
class Block:
    """`$` stands for the block's attribute, `C` for the channels, and `h` for the activations."""

    make: str
    use: str = "h = $(h)"
    trait: str = ""


# The trait "loose" is for operators that may give NaN for an infinity: see docs/operators.md.
IMAGES = [
    Block("$ = nn.Conv2d(C, C, 3, padding=1)"),
    Block("$ = nn.Conv2d(C, C, 3, padding=1, bias=False)", "h = h + $(h).relu()"),
    Block("$ = nn.Conv2d(C, C, 3, padding=1, groups=C // 4)"),
    Block("$ = nn.Conv2d(C, C, 3, padding=1, groups=C)", "h = F.max_pool2d($(h), 3, 1, 1)"),
    Block("$ = nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), nn.ReLU())", trait="loose"),
    Block("$ = nn.Parameter(torch.rand(C, 1, 1) + 0.5)", "h = h * $"),
]
TOKENS = [
    Block("$ = nn.Linear(C, C)"),
    Block("$ = nn.Sequential(nn.Linear(C, 40), nn.GELU(), nn.Linear(40, C))", trait="loose"),
    Block("$ = nn.Sequential(nn.LayerNorm(C), nn.Linear(C, C))", "h = h + $(h)", "loose"),
    Block("$ = nn.Linear(C, C)", "h = $(h).relu() @ $.weight"),
    Block("$ = nn.Embedding(20, C)", "h = h + $(torch.arange(h.shape[1]))"),
    Block("$ = nn.Buffer(torch.randn(C, C) / C**0.5)", "h = h @ ($ * 2).T"),
    Block(
        "$ = nn.MultiheadAttention(C, 2)",
        "g = h.transpose(0, 1)\nh = h + $(g, g, g, need_weights=False)[0].transpose(0, 1)",
        "attention",
    ),
]
STATE = [
    Block(
        "$ = nn.Buffer(torch.ones(()))",
        "$.mul_(0.5).add_(x.nan_to_num().clamp(-1, 1).abs().sum() / 1000 + 0.25)\nh = h * $",
        "state",
    ),
    Block(
        "$ = nn.Buffer(torch.randn(W, W) / W**0.5)",
        "h = h @ $\n$[1].add_(0.05)",
        "state",
    ),
]
BRANCHES = ["h = h * 2 if h.shape[0] == 1 else h", "h = h + 1 if h.shape[0] > 4 else h"]
MUTATIONS = ["x.mul_(0.5)", "y[:, :1].add_(1)", "x.neg_()\ny.mul_(2)"]
LAYOUTS = ["permuted", "gaps", "offset", "expanded"]
ALIASES = ["same", "overlapping", "adjacent"]
IMAGE_WIDTH = 12


@dataclass(frozen=True)
class Form:
    batch: int | None = None
    """0, 1, or None for any larger size."""
    layout: str = "dense"
    alias: str = "none"


@dataclass(frozen=True)
class Model:
    seed: int
    source: str
    shape: tuple
    """Of both inputs, with "batch" and "length" for the sizes that change."""
    traits: frozenset
    forms: tuple
    inference: bool
    """Whether all happens under `inference_mode`, the making of the weights too."""
    dynamic: bool | None
    math: str
    threads: int

    def build(self):
        torch.manual_seed(self.seed)
        return _class_of(self.source)().eval()

    def sized(self, batch, length):
        return tuple({"batch": batch, "length": length}.get(n, n) for n in self.shape)

    def mode(self):
        return torch.inference_mode() if self.inference else torch.no_grad()

    def __str__(self):
        mode = "inference_mode" if self.inference else "no_grad"
        settings = f"dynamic={self.dynamic}, math={self.math!r}, {self.threads} threads"
        return f"# Inputs {self.shape}, under {mode}, {settings}\n{self.source}"


@functools.cache
def _class_of(source):
    """One class for all sequences, or Dynamo would compile each anew."""
    names = {"torch": torch, "nn": nn, "F": nn.functional, "__name__": __name__}
    exec(source, names)
    return names["Net"]


def draw_model(seed):
    rng = random.Random(f"model {seed}")
    is_image, channels = seed % 3 == 0, rng.choice([16, 32, 64])
    shape = (
        ("batch", channels, "length", IMAGE_WIDTH) if is_image else ("batch", "length", channels)
    )
    blocks = rng.sample(IMAGES if is_image else TOKENS, rng.randint(2, 3))
    if seed % 4 == 1:
        blocks.insert(rng.randint(0, len(blocks)), rng.choice(STATE))
    traits, made, used = {block.trait for block in blocks}, [], ["h = x + y"]
    for number, block in enumerate(blocks):
        made.append(block.make.replace("$", f"self.b{number}"))
        used.append(block.use.replace("$", f"self.b{number}"))
    if rng.random() < 0.3:
        traits.add("branch")
        used.append(rng.choice(BRANCHES))
    if seed % 5 == 2:
        traits.add("mutation")
        used.insert(rng.randint(0, 1), rng.choice(MUTATIONS))
    used.append(rng.choice(["return (h,)", "return h, h.sum(-1)"]))

    made.insert(0, f"super().__init__()\nC, W = {channels}, {shape[-1]}")
    methods = [("__init__(self)", made), ("forward(self, x, y)", used)]
    body = "".join(f"def {head}:\n" + indent("\n".join(x), "    ") + "\n" for head, x in methods)
    return Model(
        seed,
        "class Net(nn.Module):\n" + indent(body, "    "),
        shape,
        frozenset(traits - {""}),
        _draw_forms(rng, "mutation" in traits),
        inference=rng.random() < 0.3,
        dynamic=rng.choice([None, True, True]),
        math=rng.choice(["fast", "fast", "fast", "strict"]),
        threads=rng.choice([1, 1, 2]),
    )


def _draw_forms(rng, mutates):
    # Eager mode refuses to write to an expanded tensor.
    layout = rng.choice([x for x in LAYOUTS if not (mutates and x == "expanded")])
    aliases = rng.sample(ALIASES, 2 if mutates else 1)
    return Form(), Form(0), Form(1), Form(layout=layout), *(Form(alias=x) for x in aliases)
