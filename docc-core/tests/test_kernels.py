"""Users' C kernels, through the builder."""

import re
import subprocess
import sys

import numpy as np
import pytest

from docc.builder import Builder
from docc.errors import CompilerError, GraphError, OptionError, OutOfRangeError, TargetError
from docc.kernels import load_kernel
from docc.plugins.registry import registry
from docc_target_openmp.target import Sequential

SOURCE = """\
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include "settings.h"

int calls_made;
float helper(float x) { return x * GAIN; }

void scale(size_t n, const float x[n], float lambda, float y[restrict n]) {
  for (size_t i = 0; i < n; i++) y[i] = helper(x[i]) * lambda;
}

static void extremes(int rows, int in, const float x[rows][in],
                     float span[rows][PAIR], int64_t where[rows]) {
  for (int r = 0; r < rows; r++) {
    span[r][0] = span[r][1] = x[r][where[r] = 0];
    for (int i = 1; i < in; i++) {
      span[r][0] = fminf(span[r][0], x[r][i]);
      if (x[r][i] > span[r][1]) span[r][1] = x[r][where[r] = i];
    }
  }
}

void windows(const float *x, float *y, uint8_t n, int k, int step) {
  for (int i = 0; i < (n - k) / step + 1; i++) y[i] = x[i * step] + x[i * step + k - 1];
}

void dot(long n, const double a[n], const double b[n], double *total) {
  *total = 0;
  while (n--) *total += a[n] * b[n];
}
"""
WINDOWS = {"x": ["n"], "y": ["(n - k) / step + 1"]}


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DOCC_DEBUG", "verify")
        yield


def write(folder, gain=2):
    (folder / "settings.h").write_text(f"#define GAIN {gain}\nenum {{ PAIR = 2 }};\n")
    (folder / "kernels.c").write_text(SOURCE)
    return folder / "kernels.c"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("kernels"))


def built(kernel, *arguments, target="sequential"):
    """A list among the arguments is the shape of an input."""
    b = Builder()
    dtype = kernel.signature.inputs[0].dtype
    values = [b.input(f"x{n}", x, dtype) if type(x) is list else x for n, x in enumerate(arguments)]
    b.output(b.apply(kernel, *values))
    return b.build(target)


@pytest.mark.parametrize("compiler", ["", "gcc"])
def test_kernels_of_one_file_among_other_operators(file, monkeypatch, compiler):
    if compiler:
        monkeypatch.setenv("DOCC_CC", compiler)
    scale, extremes = load_kernel(file, "scale"), load_kernel(file, "extremes")
    b = Builder()
    x, w = b.input("x", ["batch", 5, 3]), b.input("w")
    y = b.apply(scale, b.transpose(x, 1, 2) + b.apply(scale, w, 1), lambda_=0.25)
    span, where = b.apply(extremes, y)
    for value in (span * 10, where, y):
        b.output(value)
    weight = np.arange(5, dtype=np.float32)
    program = b.build("openmp", params={"w": weight})
    for batch in (1, 4):
        data = np.random.default_rng(batch).standard_normal((batch, 5, 3), np.float32) * 9
        y = (data.transpose(0, 2, 1) + weight * 2) / 2
        expected = np.stack([y.min(-1), y.max(-1)], -1) * 10, y.argmax(-1), y
        for got, wanted in zip(program(data), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_the_signature_is_read_from_the_declaration(file):
    assert (
        str(load_kernel(file, "scale")) == "scale(x: float32[n], lambda_: float32) -> y: float32[n]"
    )
    assert str(load_kernel(file, "extremes")) == (
        "extremes(x: float32[rows][in]) -> span: float32[rows][2], where: int64[rows]"
    )


def test_plain_pointers_take_shapes_and_a_size_too_large_is_a_fault(file):
    b, windows = Builder(), load_kernel(file, "windows", shapes=WINDOWS)
    x, _ = b.input("x", [5]), b.input("only_its_size", ["m"], "bool")
    b.output(b.apply(windows, x, k=1, step=b.dim("m") * 1024 - 1022))
    program, data = b.build("sequential"), np.float32([1, 2, 3, 4, 5])
    assert program(data, np.zeros(1, bool))[0].tolist() == [2, 6, 10]
    with pytest.raises(OutOfRangeError):
        program(data, np.zeros(2**21 + 1, bool))


def test_empty_inputs_and_an_output_with_no_dimensions(file):
    program = built(load_kernel(file, "dot", shapes={"total": []}), [0], [0])
    np.testing.assert_array_equal(program(np.ones(0), np.ones(0))[0], np.array(0.0), strict=True)


def test_an_edited_header_or_a_flag_gives_another_kernel(tmp_path):
    def gain(file, **options):
        return built(load_kernel(file, "scale", **options), [1], 1)(np.float32([1]))[0].item()

    assert [gain(write(tmp_path, value)) for value in (2, 3)] == [2, 3]
    assert gain(write(tmp_path, "OUTSIDE"), flags=["-DOUTSIDE=7"]) == 7


def test_running_needs_neither_libclang_nor_the_source(tmp_path):
    (source := tmp_path / "source").mkdir()
    built(load_kernel(write(source), "scale"), [2], 3).save(tmp_path / "model")
    script = f"""
import shutil, sys, numpy
sys.modules["clang"] = None
from docc.kernels import load_kernel
load_kernel({str(source / "kernels.c")!r}, "scale")  # It is in the cache.
shutil.rmtree({str(source)!r})
from docc.runtime import GraphExecutor
print(GraphExecutor({str(tmp_path / "model")!r}, "cpu")(numpy.float32([1, 2]))[0].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[6.0, 12.0]\n"


def test_a_file_as_editors_save_it(tmp_path):
    file = tmp_path / 'it\'s "my" kérnel $(x).c'
    text = '// caf\xe9\r\nvoid f(const short x[1], short y[1]) { *y = *x + ("\xe91"[0] & 255); }'
    file.write_bytes(b"\xef\xbb\xbf" + text.encode("latin-1"))
    kernel = load_kernel(file, "f")
    assert built(kernel, [1])(np.int16([1]))[0].item() == 0xE9 + 1
    with pytest.raises(GraphError, match=re.escape(f"{file}:2: 'x' has the shape [1]")):
        built(kernel, [2])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dot", ([3], [4]), r"kernels.c:28: 'b' has the shape \[n\], with n = 3, but got \[4\]"),
        ("dot", ([2, 3], [3, 2]), r"'b' has the shape \[n\], with n = 2 \* 3, but got \[3, 2\]"),
        ("dot", (["n"], ["m"]), "Give sizes that must be equal one name"),
        ("dot", ([3], 1.5), "'b' takes a tensor, but got 1.5"),
        ("dot", ([3],), r"missing a required argument: 'b', for dot\(a: float64\[n\]"),
        ("windows", ([3], 4, 2), r"'y' cannot have the extent .* it divides -1 by 2"),
        ("windows", ([3], 1, 0), "it divides 2 by 0"),
        ("windows", ([300], 1, 1), "'n' has the type unsigned char, but is 300"),
        ("windows", ([3], 1.5, 1), "'k' takes an integer"),
    ],
)
def test_arguments_that_do_not_fit(file, name, arguments, message):
    kernel = load_kernel(file, name, shapes={"dot": {"total": []}, "windows": WINDOWS}[name])
    with pytest.raises(GraphError, match=message):
        built(kernel, *arguments)


def test_a_wrong_element_type_names_the_parameter_and_its_line(file):
    b = Builder()
    b.output(b.apply(load_kernel(file, "scale"), b.input("x", [2], "float64"), 1))
    with pytest.raises(GraphError, match=r"kernels.c:9: 'x' holds float, .* but got float64"):
        b.build("sequential")


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("void f(const int *x, int *y) {\n *y = z; }", CompilerError, r"bad.c:3:\d+: error"),
        ('#include "absent.h"', CompilerError, r"bad.c:2:\d+: fatal error.*absent.h"),
        ("int g(int); void f(const int *x, int *y) { *y = g(*x); }", CompilerError, "undefined"),
        ("void f(int *); void g(void) {}", GraphError, "no function 'f'. Its functions are: g"),
        ("int f(const int *x, int *y) { return 0; }", GraphError, "bad.c:2: a kernel returns void"),
        ("void f(const int *x,\n int **y) {}", GraphError, r"bad.c:3: 'y' has the type int \*\*"),
        ("void f(int *x, int *y) {}", GraphError, "bad.c:2: a kernel needs an input"),
        ("void f(const int *x, int *y, int n) {}", GraphError, r"pass shapes=\{'x': \['n'\]\}"),
    ],
)
def test_faulty_sources(tmp_path, source, kind, message):
    (tmp_path / "bad.c").write_text(f"\n{source}")
    with pytest.raises(kind, match=message):
        load_kernel(tmp_path / "bad.c", "f")


def test_a_type_that_libclang_does_not_know_is_not_guessed(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CC", "gcc")
    (tmp_path / "k.c").write_text("typedef _Float32 real; void f(const real x[1], real y[1]) {}")
    with pytest.raises(CompilerError, match=r"cannot read the parameters at .*k.c:1"):
        load_kernel(tmp_path / "k.c", "f")


def test_faulty_requests(file, tmp_path, monkeypatch):
    with pytest.raises(OptionError, match="not a file"):
        load_kernel(tmp_path, "f")
    with pytest.raises(GraphError, match="shapes names 'z'"):
        load_kernel(file, "scale", shapes={"z": ["n"]})
    for extent in ("m", "lambda", "n ** 2", "exit()", 1.5):
        with pytest.raises(GraphError, match="the shape of 'y' cannot be"):
            load_kernel(file, "scale", shapes={"y": [extent]})

    class Device(Sequential):
        name = device = "toy"

    monkeypatch.setitem(registry().targets, "toy", Device)
    with pytest.raises(TargetError, match="Choose a target for the CPU"):
        built(load_kernel(file, "scale"), [1], 1, target="toy")
    monkeypatch.setitem(sys.modules, "clang", None)
    with pytest.raises(CompilerError, match="pip install libclang"):
        load_kernel(write(tmp_path, gain=11), "scale")
