"""Exports models into the working folder, and records how they run. A release runs this script.

It may therefore use only what the manual of the oldest release describes.
"""

import copy
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import docc.pytorch
import docc.runtime
from docc.builder import Builder
from docc.runtime import GraphExecutor

IS_FIRST = sys.argv[2] == "0.1.0"
DESCRIPTION = [
    f"{side}_{what}"
    for side in ("input", "output")
    for what in ("count", "names", "shapes", "dtypes")
]


def array(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy().copy()


def record(name, reference, calls, refused, new_params):
    """`reference(params, inputs)` gives the right outputs, for `params` or the original weights."""
    run = GraphExecutor(name, "cpu")

    def checked(params, inputs):
        outputs = run(*inputs)
        for got, want in zip(outputs, reference(params, inputs), strict=True):
            tolerance = 3e-2 if want.dtype == ml_dtypes.bfloat16 else 1e-4
            np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance)
        return [np.array(output) for output in outputs]

    facts = {
        "description": {key: getattr(run, key) for key in DESCRIPTION},
        "params": {key: np.array(value) for key, value in run.params.items()},
        "calls": [(inputs, checked(None, inputs)) for inputs in calls],
        "refused": refused,
        "new_params": new_params,
    }
    run.load_params(new_params)
    facts |= {"new_outputs": checked(new_params, calls[0]), "pickled": pickle.dumps(run)}
    assert not np.array_equal(facts["new_outputs"][0], facts["calls"][0][1][0])
    Path(f"{name}.record").write_bytes(pickle.dumps(facts))


def export(name, model, calls, refused, unread=(), **options):
    """Each call is a dict of keyword arguments, and the first is the example."""
    docc.pytorch.export(model.eval(), calls[0], name, **options)
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    aliases = dict(other.named_parameters(remove_duplicate=False)).keys()
    left_out = {*unread, *(aliases - dict(other.named_parameters()).keys())}
    new_params = {k: array(v) for k, v in other.state_dict().items() if k not in left_out}

    def flat(arguments):
        return [array(x) for x in tree_leaves(arguments)]

    arrays = list(map(flat, calls))

    def reference(params, inputs):
        (call,) = (call for call, known in zip(calls, arrays, strict=True) if known is inputs)
        return flat((other if params else model)(**call))

    record(name, reference, arrays, list(map(flat, refused)), new_params)


class Branching(nn.Module):
    """Its path depends on a size, so its export has conditions or paths."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 4)

    def forward(self, x):
        y = self.layer(x)
        return torch.cat([y, y.tanh()], 1) if x.shape[1] > 3 else y


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.unread = nn.Parameter(torch.randn(3))
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, ids):
        return self.head(self.embedding(ids) * self.scale)


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, mask, extra):
        y = self.layer(x).masked_fill(mask, 0) + extra["bias"][0]
        return {"scores": y, "best": y.argmax(1), "more": (y > 0, y.sum().double())}


def static():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )
    calls = [{"input": torch.randn(1, 3, 12, 12)} for _ in range(2)]
    export("static", model, calls, [torch.randn(2, 3, 12, 12), torch.randn(1, 3, 12, 12).double()])


def dynamic():
    calls = [{"x": torch.randn(*sizes, 6)} for sizes in [(2, 5), (1, 4), (8, 33)]]
    refused = [torch.randn(9, 5, 6), torch.randn(0, 5, 6)]
    # The exports of 0.1 have only the example's path.
    (refused if IS_FIRST else calls).append({"x": torch.randn(2, 3, 6)})
    shapes = {"x": {0: Dim("batch", max=8), 1: Dim.AUTO}}
    export("dynamic", Branching(), calls, refused, dynamic_shapes=shapes)


def tied():
    calls = [{"ids": torch.randint(11, (count,))} for count in (4, 7)]
    shapes = {"ids": {0: Dim("tokens")}}
    export("tied", Tied(), calls, [torch.ones(4)], unread=["unread"], dynamic_shapes=shapes)


def several():
    def call(rows):
        x, mask, extra = torch.randn(rows, 5), torch.rand(rows, 3) < 0.3, {"bias": [torch.randn(3)]}
        # Only the exports of 0.1 take inputs by position that are not in the order of `forward`.
        first = {"mask": mask} if IS_FIRST else {}
        return first | {"x": x, "mask": mask, "extra": extra}

    export("several", Several(), [call(4), call(4)], [call(3)])


def small(name, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(32, 24), nn.GELU(), nn.Linear(24, 4)).to(dtype)
    calls = [{"input": torch.randn(rows, 32, dtype=dtype)} for rows in (3, 20)]
    shapes = {"input": {0: Dim("rows")}}
    refused = [torch.randn(3, 31, dtype=dtype)]
    export(name, model, calls, refused, dynamic_shapes=shapes, **options)


def built():
    b = Builder("pairs")
    rows, width = b.dim("rows"), b.dim("width", multiple_of=2)
    pairs = b.reshape(b.input("x", (rows, width)), (rows, width // 2, 2))
    b.output(b.sum(pairs * b.sqrt(b.input("w", (2,))), dims=2), "sums")
    original = {"w": np.float32([4, 9])}
    b.build("openmp", params=original).save("built")

    def reference(params, inputs):
        return [inputs[0].reshape(len(inputs[0]), -1, 2) @ np.sqrt((params or original)["w"])]

    good, other, odd = ([array(torch.randn(shape))] for shape in [(3, 4), (1, 10), (3, 5)])
    record("built", reference, [good, other], [odd], {"w": np.float32([1, 25])})


def main():
    for module in (docc.pytorch, docc.runtime):
        assert Path(module.__file__).is_relative_to(sys.argv[1]), f"{module} is not the release's"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for step in (static, dynamic, tied, several, built):
        step()
    small("bfloat16", torch.bfloat16)
    small("libraries", targets=["openmp", "sequential", "cuda:sm_90"])


if __name__ == "__main__":
    main()
