"""What a program's results may be.

A value that no rounding has touched must equal eager's. Any other is compared with the program in
float64. How far it may lie from that depends on the program, so it is measured: the float64 program
runs a few more times, with every operand and result disturbed by as much as rounding could.
"""

from dataclasses import replace

import numpy as np
import torch

MARGIN = 4
"""The largest of a few random disturbances falls short of the worst one."""
ROUNDINGS = 4
"""What one step may lose, in roundings of its arithmetic: 2 ulp, as `exp` does."""
WINOGRAD = 32
"""The same for a convolution with `math="fast"`. F(4x4, 3x3) has factors from 1/24 to 8."""
TRIALS = 3

_MOVING = ("view", "assembly", "selection", "jump")
_FINITE_ONLY = ("norm", "attention", "convolution")
"""Where docs/operators.md lets NaN and infinity differ from eager mode."""


def is_exact(step, result, exact):
    return exact.issuperset(step.operands) and not _rounds(step, result)


def _rounds(step, result):
    return result.is_floating_point() and step.kind not in _MOVING


def _unit(dtype):
    return torch.finfo(dtype).eps / 2


def _widened(x):
    return x.double() if x.is_floating_point() else x


def _largest(x):
    return x.abs().nan_to_num(0, 0, 0).numpy().max(initial=0)


class Oracle:
    def __init__(self, program, feed, fast):
        self.program, self.fast = program, fast
        self.eager = program.values(program.arguments(feed))
        self.exact, self.open = {x.name for x in program.inputs}, set()
        for step in program.steps:
            if is_exact(step, self.eager[step.name], self.exact):
                self.exact.add(step.name)
            if self.open.intersection(step.operands) or self._is_open(step):
                self.open.add(step.name)
        self.bounds = {}
        if rounded := set(program.outputs) - self.exact - self.open:
            truth = self._in_float64(0, 0)
            trials = [self._in_float64(seed, sign) for seed in range(TRIALS) for sign in (1, -1)]
            self.bounds = {
                name: _Bound(self.eager[name], truth[name], [trial[name] for trial in trials])
                for name in rounded
            }

    def _is_open(self, step):
        if step.kind not in _FINITE_ONLY:
            return False
        # Convolutions keep a NaN in its place, as long as the weights have none.
        spared = step.kind == "convolution"
        return not all(self.eager[name].isfinite().all() for name in step.operands[spared:])

    def _in_float64(self, seed, sign):
        source = torch.Generator().manual_seed(seed)

        def noise(x):
            return (
                torch.empty(x.shape, dtype=torch.float64).uniform_(-1, 1, generator=source) * sign
            )

        values = {name: _widened(self.eager[name]) for name in self.exact}
        for step in self.program.steps:
            if step.name in self.exact:
                continue
            dtype, operands = self.eager[step.name].dtype, {x: values[x] for x in step.operands}
            if not sign or not _rounds(step, self.eager[step.name]):
                values[step.name] = _widened(step.run(operands))
                continue
            count = WINOGRAD if self.fast and step.kind == "convolution" else ROUNDINGS
            inside = count * _unit(torch.promote_types(dtype, torch.float32))
            for name, x in operands.items():
                if x.is_floating_point():
                    # A step of several operators stores what lies between them in its own type.
                    operands[name] = x * (1 + max(inside, _unit(dtype)) * noise(x))
            y = _widened(step.run(operands))
            floor = inside * _largest(y) + _unit(dtype) * torch.finfo(dtype).tiny
            values[step.name] = y * (1 + _unit(dtype) * noise(y)) + floor * noise(y)
        return values

    def coarsest(self, name):
        """The name of the least precise type of float on the way to a value."""
        steps = replace(self.program, outputs=(name,)).pruned().steps
        values = (self.eager[x] for step in steps for x in (step.name, *step.operands))
        return str(max((x.dtype for x in values if x.is_floating_point()), key=_unit))

    def fault(self, name, got):
        """What is wrong with the NumPy array `got` as the value `name`, or None."""
        want = self.eager[name]
        if (got.dtype.name, got.shape) != (str(want.dtype).removeprefix("torch."), want.shape):
            return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{tuple(want.shape)}"
        if name in self.open:
            return None
        want, allowed = _widened(want).numpy(), 0
        got = got.astype(want.dtype)
        good = _same(got, want)
        if bound := self.bounds.get(name):
            good, allowed = good | bound.admits(got), bound.allowed
        if good.all():
            return None
        return (
            f"{name} has {got[~good][:3]} for {want[~good][:3]}, first at {np.argwhere(~good)[0]}; "
            f"{np.sum(~good)} of {good.size} are off by more than {allowed:.2g}"
        )


class _Bound:
    def __init__(self, eager, truth, trials):
        others = torch.stack([eager.double(), *trials])
        self.truth, self.unit = truth.numpy(), _unit(eager.dtype)
        self.eager_error = _largest(eager.double() - truth)
        self.allowed = MARGIN * (_largest(others - truth) + self.unit * _largest(truth))
        # Infinity times a sum that cancels is NaN or either infinity, as the rounding falls.
        finite = others.isfinite() & truth.isfinite()
        self.undecided = ~(finite.numpy() | _same(others.numpy(), self.truth)).all(0)

    def admits(self, got):
        with np.errstate(invalid="ignore"):
            return self.undecided | (np.abs(got - self.truth) <= self.allowed)

    def error(self, got):
        return _largest(torch.as_tensor(got.astype(float)) - torch.as_tensor(self.truth))


def _same(a, b):
    return np.asarray((a == b) | ((a != a) & (b != b)))
