"""Checks that each operator which docs/operators.md calls native still is. It compiles no C.

    python docc-torch/tests/native_operators.py

The page is the pinned list. This imports the samples that opinfo_sweep.py compiled to write it, and
exits with 1 if one of them needs PyTorch.
"""

import argparse
import gc
import re
import sys
import warnings
from pathlib import Path

import torch
from opinfo_sweep import NATIVE, OPERATORS, Settings, cases_of, fallbacks_of, unseeded

PAGE = Path(__file__).parents[2] / "docs/operators.md"


def pinned(page):
    """The types in which each operator is native."""
    table = page.partition("\n## Operators\n")[2].strip().splitlines()
    (_, *dtypes, _), _, *rows = (
        [cell.strip(" `") for cell in row.split("|")[1:-1]] for row in table
    )
    native = {
        name: [dtype for dtype, status in zip(dtypes, cells, strict=True) if status == NATIVE]
        for name, *cells, _ in rows
    }
    return {name: types for name, types in native.items() if types}


def loss(name, dtypes, settings):
    """Why an operator is not native, or None if it is."""
    if name not in OPERATORS:
        return "OpInfo has no such operator"
    cases = [
        x for dtype in dtypes for x in cases_of(OPERATORS[name], getattr(torch, dtype), settings)
    ]
    if not cases:
        return "OpInfo has no samples"
    try:
        return ", ".join(f"{op} ({why})" for op, why in fallbacks_of(cases).items()) or None
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--only", default="", help="a regular expression for operators' names")
    parser.add_argument("--limit", type=int, default=Settings.limit, help="samples for each type")
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    gc.freeze()
    native = pinned(options.page.read_text("utf-8"))
    names, lost = [name for name in native if re.search(options.only, name)], 0
    for name in names:
        with unseeded():
            reason = loss(name, native[name], Settings(limit=options.limit))
        if reason:
            lost += 1
            print(f"LOST {name}: {reason}", flush=True)
    print(f"{len(names) - lost} of {len(names)} operators are still native")
    return lost > 0


if __name__ == "__main__":
    sys.exit(main())
