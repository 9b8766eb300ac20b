"""Draws programs. Each step is tried in eager mode, and kept if eager mode takes it.

A step that jumps (a comparison, `argmax`, a cast to integers) only reads values that no rounding
has touched. Everything else is continuous, so that a small error stays small.
"""

import math
import random

import torch

from .oracle import is_exact
from .programs import Feed, Input, N, Program, Step

EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 35, 64]
SYMBOLIC_SIZES = [11, 13, 19]
"""Apart from the extents, so that an extent's value tells whether it is the symbol."""
FLOATS = [torch.float32] * 7 + [torch.bfloat16, torch.float16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
MOST_ELEMENTS = 12_000
LARGEST = 1000
"""Far from where float16 overflows, which `math="fast"` may skip."""


def generate(seed, symbolic):
    return _Generator(seed, symbolic).finish()


class _Generator:
    def __init__(self, seed, symbolic):
        self.seed, self.random = seed, random.Random(seed)
        self.size = self.pick(*SYMBOLIC_SIZES) if symbolic else -1
        other = self.pick(2, 3, 8, 16, 21, 33) if symbolic else -1
        self.feeds = Feed(self.size), Feed(other, special=self.chance(0.6))
        self.inputs, self.steps, self.exact = [], [], set()
        self.values = {}, {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def finish(self):
        shape, image = [math.inf], self.chance(0.25)
        while math.prod(shape) > MOST_ELEMENTS // 2:
            shape = self.random.choices(EXTENTS, k=self.pick(1, 2, 2, 3, 3, 4, 4, 4))
            if image:
                sides = self.random.choices([4, 7, 9, 12, 14], k=2)
                shape = [self.pick(1, 1, 2), self.pick(3, 16, 16, 24, 32), *sides]
            for _ in range(self.pick(1, 1, 2) if self.size > 0 else 0):
                shape[self.pick(*([0, 2, 3] if image else range(len(shape))))] = self.size
        dtype = self.pick(*(FLOATS if self.chance(0.82) else OTHERS))
        names = [self.input(shape, dtype, self.chance(0.1), scale=self.pick(1, 1, 1, 1, 0.01, 40))]
        # Each program favours some families, so that they also meet their own kind.
        weights = [weight * self.pick(0.3, 1, 3) for weight in FAMILIES.values()]
        weights[list(FAMILIES).index(_Generator.convolution)] *= 4 if image else 1
        length = self.random.randint(3, 10)
        while len(self.steps) < length:
            (family,) = self.random.choices(list(FAMILIES), weights)
            name = names[-1] if self.chance(0.85) else self.pick(*names)
            if self.attempt(family, name):
                names.append(self.steps[-1].name)
        outputs = {names[-1], *self.random.sample(names[1:], self.pick(0, 0, 1, 2))}
        parts = self.inputs, self.steps, sorted(outputs), self.feeds
        return Program(self.seed, *map(tuple, parts)).pruned()

    def attempt(self, family, name):
        x = self.values[0][name]
        if not x.ndim and family is not _Generator.arithmetic:
            return False
        try:
            source = family(self, name, x, self.random.randrange(max(x.ndim, 1)))
            step = Step(f"v{len(self.steps)}", source or "None.refused", family.__name__)
            results = [step.run(values) for values in self.values]
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError):
            return False
        y = results[0]
        least = 0 if self.chance(0.1) else 1
        if y.ndim > 5 or not all(least <= z.numel() <= MOST_ELEMENTS for z in results):
            return False
        if y.is_floating_point() and not (y.abs() < LARGEST).all():
            return False
        if is_exact(step, y, self.exact):
            self.exact.add(step.name)
        elif step.kind == "jump" or not y.is_floating_point():
            return False
        self.steps.append(step)
        for values, result in zip(self.values, results, strict=True):
            values[step.name] = result
        return True

    def input(self, shape, dtype, constant=None, scale=1.0):
        if math.prod(shape) > 8 * MOST_ELEMENTS:
            raise ValueError("too large")
        shape = tuple(N if extent == self.size else extent for extent in shape)
        order = list(range(len(shape)))
        if self.chance(0.25):
            self.random.shuffle(order)
        constant = N not in shape and (self.chance(0.6) if constant is None else constant)
        name, seed = f"x{len(self.inputs)}", self.random.getrandbits(30)
        self.inputs.append(Input(name, shape, dtype, tuple(order), constant, seed, scale))
        for values, feed in zip(self.values, self.feeds, strict=True):
            values[name] = self.inputs[-1].value(feed)
        self.exact.add(name)
        return name

    def weight(self, shape, x, fan_in):
        return self.input(shape, x.dtype, self.chance(0.75), max(fan_in, 1) ** -0.5)

    def partner(self, x, mixed=True):
        """An earlier value of the same shape, which closes a diamond, or one that broadcasts."""
        earlier = [
            step.name
            for step in self.steps
            if (y := self.values[0][step.name]) is not x
            and y.shape == x.shape
            and (mixed or y.dtype == x.dtype)
        ]
        if earlier and self.chance(0.6):
            return self.pick(*earlier)
        shape = [self.pick(1, extent) for extent in x.shape][self.pick(0, 0, 1) :]
        dtype = self.pick(*FLOATS, *OTHERS) if mixed and self.chance(0.12) else x.dtype
        return self.input(shape, dtype)

    def part(self, dim):
        span = self.pick("1:", ":-1", "::2", "1::3", "-3:", ":2", "2:5")
        return f"[{':, ' * dim}{span}]"

    def places(self, a, dim):
        return f"{self.input([self.pick(*EXTENTS)], torch.int64)} % {a}.shape[{dim}]"

    def lazily(self, *choices):
        """One of the choices. Those that declare inputs are functions."""
        choice = self.pick(*choices)
        return choice() if callable(choice) else choice

    # Each family is given a value's name, the value and one of its dimensions.

    def view(self, a, x, d):
        few, order = self.pick(1, 2, 3), self.random.sample(range(x.ndim), x.ndim)
        return self.pick(
            f"{a}.transpose({d}, -1)",
            f"{a}.permute({order})",
            f"{a}.permute({order}).contiguous()",
            f"{a}.flatten({d})",
            f"{a}.flatten(0, {d})",
            f"{a}.reshape({a}.shape[::-1])",
            f"{a}.unflatten({d}, ({self.pick(2, 3, 4, 5)}, -1))",
            f"{a}.unsqueeze({d})",
            f"{a}{self.part(d)}",
            f"{a}{self.part(d)}",
            f"{a}.select({d}, {self.pick(0, 1, -1)})",
            f"{a}.chunk({few + 1}, {d})[{self.pick(0, 1, -1)}]",
            f"{a}.flip({d})",
            f"{a}.roll({self.pick(few, -few)}, {d})",
            f"{a}.repeat({[few if k == d else 1 for k in range(x.ndim)]})",
            f"{a}.repeat_interleave({few}, {d})",
            f"{a}.expand({few}, *{a}.shape)",
            f"{a}.unfold({d}, {few + 1}, {self.pick(1, 2, 3)})",
            f"{a}.diagonal({self.pick(0, 1, -1)}, {d}, -1)",
            f"F.pixel_shuffle({a}, 2)",
        )

    def assembly(self, a, x, d):
        pads = self.random.choices([0, 0, 1, 2, 3, -1], k=2 * self.pick(1, 2))
        return self.lazily(
            lambda: f"torch.cat([{a}, {self.partner(x, False)}.expand_as({a})], {d})",
            lambda: f"torch.stack([{self.partner(x, False)}.expand_as({a}), {a}], {d + 1})",
            f"torch.cat([{a}{self.part(d)}, {a}, {a}{self.part(d)}], {d})",
            f"F.pad({a}, {pads}, value={self.pick(0, 0, 1)})",
            f"F.pad({a}, {pads}, value={self.pick(0, 0, 1)})",
            f"F.pad({a}, {[*map(abs, pads)]}, {self.pick('reflect', 'replicate', 'circular')!r})",
            f"{a}.{self.pick('tril', 'triu')}({self.pick(-1, 0, 2)})",
            lambda: f"{a}.index_select({d}, {self.places(a, d)})",
            lambda: f"{a}.gather({d}, {self.input(x.shape, torch.int64)} % {a}.shape[{d}])",
            f"F.interpolate({a}, scale_factor=2)",
        )

    def selection(self, a, x, d):
        return self.lazily(
            *(f"{a}.relu()", f"{a}.relu()", f"{a}.abs()", f"-{a}", f"{a}.clamp(0, 2)"),
            lambda: f"torch.{self.pick('maximum', 'minimum')}({a}, {self.partner(x, False)})",
            lambda: f"torch.where({self.input(x.shape[d:], torch.bool)}, {a}, {self.pick(0, 1)})",
            f"{a}.{self.pick('amax', 'amin')}({d}, {self.chance(0.5)})",
            f"{a}.{self.pick('sort', 'cummax', 'max')}({d}).values",
            f"F.max_pool2d({a}, {self.pick(2, 3)}, {self.pick(1, 2)}, {self.pick(0, 1)})",
        )

    def arithmetic(self, a, x, d):
        return self.lazily(
            *[lambda: f"{a} {self.pick('+', '-', '*')} {self.partner(x)}"] * 6,
            lambda: f"{a} / ({self.partner(x)}.abs() + 1.5)",
            f"{a} {self.pick('+', '*', '/')} {self.pick(2, 3, -1, 0.3)}",
            f"{a} * {a}",
            f"{a}.to({self.pick(*FLOATS[-4:])})",
            f"{a}.{self.pick('tanh', 'sigmoid', 'erf', 'exp', 'sin', 'cos')}()",
            f"({a}.abs() + 0.5).{self.pick('log', 'sqrt', 'rsqrt', 'reciprocal')}()",
            f"F.{self.pick('silu', 'hardswish', 'leaky_relu', 'softplus', 'elu')}({a})",
        )

    def jump(self, a, x, d):
        if a not in self.exact:
            return None
        few = self.pick(2, 3, -3, 7)
        return self.lazily(
            lambda: f"{a} {self.pick('<', '>=', '==', '!=')} {self.partner(x)}",
            lambda: f"torch.where({a} > 0, {self.partner(x, False)}, {a})",
            f"{a}.{self.pick('floor', 'round', 'sign', 'isnan')}()",
            f"{a}.nan_to_num().clamp(0, 100).to({self.pick(*OTHERS)})",
            f"{a}.{self.pick('argmax', 'argmin', 'any', 'all')}({d}, {self.chance(0.5)})",
            f"{a}.argsort(dim={d}, stable=True)",
            None if x.is_floating_point() else f"{a} {self.pick('//', '%', '&', '^')} {few}",
            None if x.is_floating_point() else f"{a}.to({self.pick(*OTHERS)})",
        )

    def reduction(self, a, x, d):
        dims = sorted({d, self.random.randrange(x.ndim), self.pick(d, x.ndim - 1)})
        return self.pick(
            f"{a}.sum({d}, {self.chance(0.5)})",
            f"{a}.{self.pick('sum', 'mean')}({dims}, {self.chance(0.5)})",
            f"{a} - {a}.{self.pick('mean', 'amax', 'sum')}({dims}, True)",
            f"{a}.{self.pick('softmax', 'log_softmax', 'logsumexp')}({d})",
            f"{a}.cumsum({d})",
            f"F.avg_pool2d({a}, {self.pick(2, 3)}, {self.pick(1, 2)}, {self.pick(0, 1)})",
            f"F.adaptive_avg_pool2d({a}, {self.pick(1, 2, 3)})",
        )

    def norm(self, a, x, d):
        def each(dim):
            return self.input([x.shape[dim]], x.dtype, True)

        return self.lazily(
            lambda: f"F.layer_norm({a}, {a}.shape[-1:], {each(-1)}, {each(-1)}, 0.01)",
            lambda: f"F.batch_norm({a}, {each(1)}, {each(1)}.abs() + 1, {each(1)}, {each(1)})",
            f"F.group_norm({a}, {self.pick(1, 2, 4)}, eps=0.01)",
            f"{a} * ({a}.square().mean({d}, True) + 0.01).rsqrt()",
            f"{a}.var({d}, correction=0, keepdim=True)",
            f"F.gelu({a}, approximate={self.pick('none', 'tanh')!r})",
        )

    def product(self, a, x, d):
        n, k = self.pick(*EXTENTS, 48, 70), x.shape[-1]
        batch = [self.pick(1, extent, extent) for extent in x.shape[:-2]]
        return self.lazily(
            lambda: f"F.linear({a}, {self.weight([n, k], x, k)})",
            lambda: f"F.linear({a}, {self.weight([n, k], x, k)}, {self.weight([n], x, 1)})",
            lambda: f"{a} @ {self.weight([*batch, k, n], x, k)}",
            lambda: f"{self.weight([n, x.shape[-2]], x, x.shape[-2])} @ {a}",
            lambda: f"{a} @ {self.partner(x, False)}.transpose(-1, -2)",
            f"{a}.mT @ {a}",
            lambda: f"F.linear({a}, {self.weight([n, k], x, k)}) * {self.weight([n], x, 1)}",
        )

    def attention(self, a, x, d):
        if x.ndim < 2:
            return None
        length = self.pick(*EXTENTS, x.shape[-2])
        k, v = (self.input([*x.shape[:-2], length, x.shape[-1]], x.dtype) for _ in "kv")
        mask = self.input([self.pick(1, x.shape[-2]), length], x.dtype)
        whole = "F.scaled_dot_product_attention"
        scale = None if self.size < 0 else 0.3  # A symbolic one would be left to PyTorch.
        return self.pick(
            f"{whole}({a}, {k}, {v}, is_causal={self.chance(0.5)}, scale={scale})",
            f"{whole}({a}, {k}, {v}, {mask}, scale={scale})",
            f"{whole}({a}, {a}.flip(-1), {a}, is_causal={self.chance(0.5)}, scale={scale})",
            f"({a} @ {k}.mT * 0.25).softmax(-1) @ {v}",
            f"({a} @ {k}.mT / 3 + {mask}).softmax({self.pick(-1, -1, -2)}) @ {v}",
            f"({a} @ {a}.mT / 8).softmax(-1) @ {a}",
            f"({a} @ {k}.mT + torch.full_like({mask}, -inf).triu(1)).softmax(-1) @ {v}",
        )

    def convolution(self, a, x, d):
        if x.ndim < 3 or not x.is_floating_point():
            return None
        rank, channels = x.ndim - 2, x.shape[1]
        if channels in (0, self.size):
            return None
        if rank == 2 and channels % 16 == 0 and self.chance(0.4):  # What Winograd can take.
            shape = [self.pick(16, 17, 32, 35, 64), channels, 3, 3]
            weight = self.input(shape, x.dtype, True, (9 * channels) ** -0.5)
            return f"F.conv2d({a}, {weight}, padding={self.pick(0, 1, 1, 2, (1, 0))})"
        groups = self.pick(1, 1, 1, channels, math.gcd(channels, self.pick(2, 4, 8)))
        each = self.pick(1, 1, 2) if groups == channels > 1 else self.pick(*EXTENTS[: 13 - groups])
        each = self.pick(each, 16, 32) if groups == 1 else each
        window = [self.pick(1, 3, 3, 3, 2, 5)] * rank
        if self.chance(0.15):
            window[0] = self.pick(1, 2, 4)
        fan_in = channels // groups * math.prod(window)
        bias = self.weight([groups * each], x, 1) if self.chance(0.5) else None
        stride, padding = self.pick(1, 1, 1, 2, 3), self.pick(0, 1, 1, 2)
        if 1 in window and 1 in x.shape[2:] and padding % stride:
            return None  # Every window lies in the padding, which can crash eager mode's oneDNN.
        settings = f"{bias}, {stride}, {padding}, dilation={self.pick(1, 1, 1, 2)}, groups={groups}"
        if self.chance(0.12):
            weight = self.weight([channels, each, *window], x, fan_in)
            return f"F.conv_transpose{rank}d({a}, {weight}, {settings})"
        weight = self.weight([groups * each, channels // groups, *window], x, fan_in)
        return f"F.conv{rank}d({a}, {weight}, {settings})"

    def mutation(self, a, x, d):
        part, verb = self.part(d), self.pick("add_", "mul_", "copy_")
        view = self.pick(f"t{part}", f"t.select({d}, -1)", f"t.mT{part}", "t.diagonal()")
        change = self.lazily(
            f"{view}.{self.pick('zero_()', 'fill_(2)', 'mul_(2)', 'relu_()')}",
            lambda: f"{view}.{verb}({self.input([], x.dtype)})",
            f"t{part}.{verb}({a}.flip({d}){part})",
            f"(t{part}.add_(1), t{self.part(0)}.neg_())",
            lambda: f"t.index_fill_({d}, {self.places(a, d)}, 1)",
            lambda: f"t.index_add_({d}, i := {self.places(a, d)}, {a}.index_select({d}, i))",
        )
        return f"changed({a}, lambda t: {change})"


FAMILIES = {
    _Generator.view: 6,
    _Generator.assembly: 3,
    _Generator.selection: 2,
    _Generator.arithmetic: 5,
    _Generator.jump: 2,
    _Generator.reduction: 2,
    _Generator.norm: 1,
    _Generator.product: 2,
    _Generator.attention: 0.6,
    _Generator.convolution: 3,
    _Generator.mutation: 1.5,
}
