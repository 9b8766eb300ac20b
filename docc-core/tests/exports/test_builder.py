import ml_dtypes
import numpy as np
import pytest

from docc.builder import Builder
from docc.builder.operators import OPERATORS
from docc.errors import DivisionByZeroError, GraphError, InputError, TargetError
from docc.ops import arithmetic
from docc.plugins.registry import registry
from docc.runtime import GraphExecutor
from docc_target_openmp.target import Sequential


def random(*shape):
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def add_sqrt():
    b = Builder("add_sqrt")
    b.output(b.input("x") + b.sqrt(b.input("y")))
    return b


def test_x_plus_sqrt_y_is_one_kernel():
    b, x, y = add_sqrt(), random(4), random(5)[1:]
    assert str(b).splitlines() == [
        "graph add_sqrt",
        "  input x: float32[?]",
        "  input y: float32[?]",
        "  %0 = sqrt(y)",
        "  %1 = add(x, %0)",
        "  output output0 = %1",
    ]
    program = b.build("openmp", shapes={"x": (4,)})
    assert program.input_shapes == [(4,), (4,)] and len(program.kernels) == 1
    assert "sqrt(" in program.sdfg and "docc_run" in program.source
    np.testing.assert_allclose(program(x, y)[0], x + np.sqrt(y), rtol=1e-6)


def test_the_root_of_a_parameter_is_computed_ahead(tmp_path):
    x, y = random(4), random(5)[1:]
    program = add_sqrt().build("openmp", params={"y": y})
    run, ahead = program.sdfg.split("sdfg pack")
    assert "sqrt(" not in run and " + " in run and "sqrt(" in ahead
    assert program.input_names == ["x"] and (program.params["y"] == y).all()
    np.testing.assert_allclose(program(x)[0], x + np.sqrt(y), rtol=1e-6)
    program.load_params({"y": y * 4})
    program.save(tmp_path / "model")
    saved = GraphExecutor(tmp_path / "model")
    np.testing.assert_allclose(saved(x)[0], x + 2 * np.sqrt(y), rtol=1e-6)


def test_a_convolution_of_a_sum():
    b = Builder("conv")
    image = (1, 24, 56, 56)
    b.output(b.conv(b.input("A", image) + b.input("B", image), b.input("C", (144, 24, 1, 1))))
    a, other, c = random(*image), random(*image)[..., ::-1], random(144, 24, 1, 1)
    expected = np.einsum("nchw,oc->nohw", (a + other).astype(float), c[:, :, 0, 0])
    np.testing.assert_allclose(b.build("openmp")(A=a, B=other, C=c)[0], expected, rtol=1e-5)


def test_dynamic_dimensions_and_many_kinds_of_operator():
    b = Builder()
    width = b.dim("width", low=2, multiple_of=2)
    x, i = b.input("x", ("batch", 1, width)), b.input("i", dtype=np.int32)
    values, positions = b.sort(x, descending=True)
    left, _ = b.split(x, [1, width - 1], dim=2)
    outputs = {
        "arithmetic": np.float32(2) ** -abs(1 - x) / 3,
        "chosen": b.where((x > 0.5) & ~(i < 1), b.cast(7 // i, "float32"), left),
        "pooled": b.max_pool(x, 2),
        "pairs": b.reshape(b.cat([x, values], 0), (-1, width // 2, 2)),
        "last": b.sum(positions * b.eq(b.arange(width), width - 1), dims=2, dtype="int64"),
        "own": b.apply(lambda a, k: arithmetic.maximum(a, k), x, 0.5),
    }
    for name, value in outputs.items():
        b.output(value, name)
    program = b.build("sequential")
    assert program.output_shapes[2] == ("batch", 1, "width // 2")
    for x in (random(1, 1, 2), random(3, 1, 6)):
        i = (1 + 3 * x).astype(np.int32)
        expected = [
            2 ** -abs(1 - x) / 3,
            np.where(x > 0.5, 7 // i, x[..., :1]),
            np.maximum(x[..., ::2], x[..., 1::2]),
            np.concatenate([x, -np.sort(-x)]).reshape(-1, x.shape[2] // 2, 2),
            x.argmin(2),
            np.maximum(x, 0.5),
        ]
        for got, wanted in zip(program(x, i), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6)
    with pytest.raises(InputError, match="width % 2 == 0, but got width = 5"):
        program(x[..., :5], i[..., :5])
    with pytest.raises(DivisionByZeroError):
        program(x, i * 0)


def test_equality_and_shifts_are_elementwise():
    b = Builder()
    i = b.input("i", (3,), "int64")
    b.output(b.where(i == 1, 1 << i, i >> 1) + (i != 0))
    assert b.build("sequential")(np.array([0, 1, 6]))[0].tolist() == [0, 3, 4]
    assert i in {i}


def test_every_dtype_and_empty_and_scalar_shapes_go_in_and_out(tmp_path):
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    dtypes, shapes = [*names.split(), ml_dtypes.bfloat16], [(3,), (), (0, 2)]
    arrays = [(random(*shapes[n % 3]) * 9).astype(dtype) for n, dtype in enumerate(dtypes)]
    b = Builder()
    for n, array in enumerate(arrays * 2):
        b.output(b.input(f"v{n}", array.shape, array.dtype))
    program = b.build("sequential", params={f"v{n}": array for n, array in enumerate(arrays)})
    program.save(tmp_path)
    for got, array in zip(GraphExecutor(tmp_path)(*arrays), arrays * 2, strict=True):
        np.testing.assert_array_equal(got, array, strict=True)


def test_names_stay_text(tmp_path):
    names = ['"); abort(); /*', "*/\n#error ??/", "../é😀\\", "%n%s", "", "self", "format_version"]
    b = Builder(names[1])
    inputs = [b.input(name, (names[0],) if n else (1,)) for n, name in enumerate(names)]
    b.output(sum(inputs), names[2])
    b.build("sequential", params={names[0]: np.ones(1, "f4")}).save(tmp_path / "model")
    run = GraphExecutor(tmp_path / "model")
    run.run(**dict.fromkeys(names[1:], np.ones(2, "f4")))
    assert run.get_output(names[2]).tolist() == [7, 7]
    assert list(run.params) == names[:1] and run.output_shapes == [(names[0],)]
    with pytest.raises(InputError, match='input "%n%s": expected'):
        run.set_input("%n%s", np.ones(2))


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda b: b.input("x") + b.input("y"), r"shapes of \['x', 'y'\] are unknown"),
        (lambda b: b.input("x", (2, 2)) @ b.input("y"), r"shapes of \['y'\] are unknown"),
        (
            lambda b: b.input("x", (2,)) + b.input("y", (3,)),
            r"add\(x: float32\[2\], y: .*broadcast",
        ),
        (lambda b: b.input("x", ("n",)) + b.input("y", ("m",)), "must be equal one name"),
        (lambda b: b.input("x", (2, "k")) @ b.input("y", (4, 2)), "with k = 1, matmul"),
        (lambda b: b.select(b.input("x", ("n",)), 0, 5), "with n = 1, select"),
        (lambda b: b.reshape(b.input("x", (b.dim("n", 2),)), (-1, 2)), "with n = 3, reshape"),
        (lambda b: b.input("x", (2 * b.dim("n"),)), "'n' must be a whole dimension"),
        (lambda b: b.input("x", (None, 3)), "must list sizes"),
        (lambda b: b.input("x", (-1,)), "must list sizes"),
        (lambda b: b.input("x", dtype="float8"), "unknown dtype"),
        (lambda b: b.input("x") + b.input("x"), "a name of its own"),
        (lambda b: b.input("x\0", (1,)), "cannot be the name"),
        (lambda b: b.input("x") + Builder().input("y"), "another builder"),
        (lambda b: b.input("x") + np.ones(2), "an array is no operand"),
        (lambda b: b.softmax(b.input("x", (2,)), axis=0), "softmax.*'axis'"),
        (lambda b: b.clamp(b.input("x", (2,)), None, 1), "a value or a number, but got None"),
        (lambda b: b.input("x", (2,)) @ 2, r"matmul\(x: float32\[2\]\)"),
        (lambda b: b.split(b.input("x", (4,)), 2), "each part's length"),
        (lambda b: b.narrow(b.input("x", (4,)), 0, 0, 3, -1), "step must be positive"),
        (lambda b: b.unfold(b.input("x", (4,)), 0, 6, -1), "step must be positive"),
        (lambda b: b.searchsorted(b.input("x", (2, 4)), b.input("y", (3, 4))), "one for each row"),
        (lambda b: b.dim("n", 1.5), "positive integers"),
    ],
)
def test_a_wrong_graph_is_refused(define, message):
    b = Builder()
    with pytest.raises(GraphError, match=message):
        b.output(define(b))
        b.build("sequential")


def test_wrong_arguments_of_build_are_refused():
    with pytest.raises(GraphError, match="no input 'z'"):
        add_sqrt().build(shapes={"z": (1,)})
    with pytest.raises(GraphError, match=r"'y' has the shapes \(3,\) and \(4,\)"):
        add_sqrt().build(shapes={"y": (3,)}, params={"y": random(4)})
    with pytest.raises(InputError, match=r"expected float32 on cpu, but got <float64\[4\]"):
        add_sqrt().build(params={"y": np.ones(4)})
    with pytest.raises(AttributeError, match="nearest are: sqrt"):
        Builder().sqroot  # noqa: B018
    assert OPERATORS.keys().isdisjoint(vars(Builder))


def test_the_default_target_is_a_device_that_is_there_and_else_the_cpu(monkeypatch, toy):
    class Absent(toy):
        def __init__(self, arch):
            raise TargetError("no driver")

    for targets, device in [({"toy": toy}, "toy:0"), ({"toy": Absent}, "cpu")]:
        monkeypatch.setattr(registry(), "targets", {"sequential": Sequential, **targets})
        program = add_sqrt().build(shapes={"x": ()})
        assert program(np.float32(1), np.float32(4)) == [3] and program.device == device
