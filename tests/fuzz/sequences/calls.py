"""The inputs of a call, and what its results may be."""

import math
from dataclasses import replace

import torch

TOLERANCE = 1e-4
"""As a share of a result's largest element, as for `DOCC_DEBUG=check`."""


class Fault(Exception):
    """docc has done something else than eager mode."""


def inputs_of(model, call):
    """New tensors each time, with the same values."""
    source = torch.Generator().manual_seed(call.seed)
    batch, *rest = shape = model.sized(call.batch, call.length)

    def noise(*sizes):
        return torch.randn(sizes, generator=source)

    x, y = noise(*shape), noise(*shape)
    if call.layout == "permuted":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif call.layout == "gaps":
        x = noise(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
    elif call.layout == "offset":
        x = noise(x.numel() + 3)[3:].view(shape)
    elif call.layout == "expanded":
        y = noise(1, *rest).expand(shape)
    if call.alias == "same":
        y = x
    elif call.alias != "none":
        both, shift = noise(2 * batch, *rest), 1 if call.alias == "overlapping" else batch
        x, y = both[:batch], both[shift : shift + batch]
    if call.poison is not None:
        x[tuple(torch.randint(n, (), generator=source).item() for n in shape)] = call.poison
    return x, y


def left_open(model, call, twin):
    """For each result, the elements that may differ from eager's, or None if there are none.

    They are among those that read the poison. Whether a huge number overflows depends on the order
    of a sum, and docs/operators.md names the operators that may turn an infinity into NaN.
    """
    if call.poison is None:
        return None
    is_loose = math.isfinite(call.poison) or (math.isinf(call.poison) and "loose" in model.traits)
    if not is_loose and "attention" not in model.traits:
        return None
    inputs = inputs_of(model, replace(call, poison=math.nan))
    samples = (inputs[0] + inputs[1]).isnan().flatten(1).any(1)
    buffers = {name: x.clone() for name, x in twin.named_buffers()}
    results = torch.func.functional_call(twin, buffers, inputs)
    if "attention" in model.traits:
        return [samples.view(-1, *[1] * (x.dim() - 1)).expand_as(x) for x in results]
    return [x.isnan() for x in results]


def compare(what, got, want, ignored=None, tolerance=TOLERANCE):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise Fault(f"{what} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    if ignored is not None:
        got, want = got.masked_fill(ignored, 0), want.masked_fill(ignored, 0)
    if torch.equal(got, want):
        return
    allowed = tolerance * want.abs().nan_to_num(0, 0, 0).max().item()
    wrong = ~torch.isclose(got, want, 0, allowed, equal_nan=True)
    if wrong.any():
        raise Fault(
            f"{what} has {got[wrong][:3].tolist()} for {want[wrong][:3].tolist()}; "
            f"{wrong.sum()} of {wrong.numel()} are off by more than {allowed:.2g}"
        )
