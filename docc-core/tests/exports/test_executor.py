import ctypes
import gc
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from docc.errors import (
    FormatError,
    InputError,
    OptionError,
    OutOfMemoryError,
    OutOfRangeError,
    TargetError,
)
from docc.runtime import GraphExecutor, dlpack
from docc.runtime.loader import load_library
from docc.runtime.timing import BenchmarkResult, Schedule


@pytest.fixture(params=["cpu", "toy:1"])
def run(folder, request):
    return GraphExecutor(folder, request.param)


def assert_weights_are(k, run, affine):
    y, row = run(*affine.inputs())
    np.testing.assert_array_equal(y, np.full((2, 8), 9 * k + 0.5, np.float32), strict=True)
    np.testing.assert_array_equal(row, y[:1], strict=True)


class Producer:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def toy_counter(folder, name):
    return ctypes.c_int64.in_dll(load_library((folder / "toy.so").read_bytes(), "toy"), name)


def test_it_describes_the_model(run):
    assert (run.input_count, run.input_names) == (2, ["x", "pick"])
    assert (run.input_shapes, run.input_dtypes) == ([("rows", 8), (1,)], ["float32", "int64"])
    assert (run.output_count, run.output_names, run.output_type) == (2, ["y", "row"], "numpy")
    assert (run.output_shapes, run.output_dtypes) == ([("rows", 8), (1, 8)], ["float32"] * 2)


def test_inputs_in_any_layout_and_outputs_that_outlast_calls_and_the_model(folder):
    run, generator = GraphExecutor(folder), np.random.default_rng(0)
    w, bias, x = (generator.standard_normal(n, np.float32) for n in [(8, 8), 8, (5, 8)])
    run.load_params({"w": np.asfortranarray(w), "bias": Producer(bias)})
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(5, 8)
    layouts = [x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), unaligned]
    layouts += [
        Producer(np.asfortranarray(x)),
        Producer(np.repeat(x, 2, 1)[:, ::2]),
        x.__dlpack__(),
    ]
    results = [run(layout, [4]) for layout in layouts]
    for _ in range(9):
        run(x * 0, [0])
    del run
    gc.collect()
    for y, row in results:
        np.testing.assert_allclose(y, x @ w.T + bias + 0.5, atol=1e-5)
        np.testing.assert_array_equal(row, y[4:])


def test_running_by_name(run, affine):
    x, pick = affine.inputs()
    with pytest.raises(InputError, match="no outputs yet"):
        run.get_outputs()
    run.set_input("x", x * 5)
    run.set_input(name="x", value=x)
    with pytest.raises(InputError, match='expected a value for "pick"'):
        run.run()
    x *= 2
    run.run(pick=pick)
    assert run.get_output("y")[1, 7] == run.get_output(1)[0, 0] == 9.5
    run.set_input(x=x)
    run.run()
    out = np.zeros((8, 2), np.float32).T
    assert run.get_output("y", out) is out and (out == 17.5).all()
    run.infer(x * 2, pick=pick)
    assert [output[0, 0] for output in run.get_outputs()] == [33.5, 33.5]


X, PICK = np.ones((2, 8), np.float32), np.array([0])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda r: r(X), r'expected 2 inputs \("x", "pick"\), but got 1'),
        (lambda r: r(X, x=X), "both by position and by name"),
        (lambda r: r(X, pik=PICK), 'no input \'pik\'; it has 2: "x", "pick"'),
        (lambda r: r(X[:, :7], PICK), r'"x": expected float32\[rows, 8\], but got float32\[2, 7\]'),
        (lambda r: r(X[0], PICK), r"but got float32\[8\]"),
        (lambda r: r(X.astype(float), PICK), r"but got float64\[2, 8\]"),
        (lambda r: r(X.astype(object), PICK), r"but got object\[2, 8\]"),
        (lambda r: r(Producer(X.astype(complex)), PICK), r"but got complex128\[2, 8\]"),
        (lambda r: r(X[:0], PICK), "1 <= rows, but got rows = 0"),
        (lambda r: r(X, "0"), r'"pick": expected int64\[1\] as a NumPy array .* got str'),
        (lambda r: r.set_input("x", PICK), r"but got int64\[1\]"),
        (lambda r: r.set_input(2, X), "no input 2"),
        (lambda r: r.get_output("z"), "no output 'z'"),
        (lambda r: r.get_output(0, X[:1]), r"expected float32\[2, 8\] on cpu, .*\[1, 8\]"),
        (lambda r: r.get_output(0, np.broadcast_to(X, X.shape)), "writable"),
        (lambda r: r.load_params(3), "but got int"),
        (lambda r: r.load_params({"w": X}), r'"w": expected float32\[8, 8\], but got .*\[2, 8\]'),
        (
            lambda r: r.load_params({"bias": X[0]}),
            r'weight "w", float32\[8, 8\], but it is missing',
        ),
        (lambda r: r.load_params({**r.params, "v": X}), 'no weight "v"; it has 3, such as "w"'),
        (lambda r: r.load_params({"w\0": X}), "null character"),
    ],
)
def test_misuse_is_named_and_harmless(run, affine, misuse, message):
    run(X, PICK)
    with pytest.raises(InputError, match=message):
        misuse(run)
    assert_weights_are(1, run, affine)


def test_an_index_out_of_range_is_an_error(run, affine):
    with pytest.raises(OutOfRangeError):
        run(X, [2])
    assert_weights_are(1, run, affine)


def test_weights_from_a_path_bytes_or_a_dict(run, affine, tmp_path):
    safetensors.numpy.save_file(affine.weights(2), tmp_path / "w", metadata={"format": 'p"t'})
    run.load_params(tmp_path / "w")
    (tmp_path / "w").write_bytes(b"")
    assert_weights_are(2, run, affine)
    w, bias = affine.weights(3).values()
    content = safetensors.numpy.save({"w": w, affine.alias: bias})
    run.load_params(content)
    assert_weights_are(3, run, affine)

    before = run.params
    run.load_params(affine.weights(4))
    assert_weights_are(4, run, affine)
    assert (before["w"] == 3).all() and not before["w"].flags.writeable

    # Python's JSON escapes all that is not ASCII, which safetensors leaves as it is.
    length = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + length]), indent=1).encode()
    run.load_params(bytearray(len(header).to_bytes(8, "little") + header + content[8 + length :]))
    assert_weights_are(3, run, affine)


def test_dlpack_outputs_stay_on_the_device_and_can_be_fed_back(folder):
    run = GraphExecutor(folder, "toy:1")
    run.set_output_type("dlpack")
    y, row = run(X, PICK)
    assert (y.shape, y.dtype, y.device, y.__dlpack_device__()) == (
        (2, 8),
        "float32",
        "toy:1",
        (12, 1),
    )
    capsule = y.__dlpack__()
    assert (dlpack.inside(capsule).device_type, dlpack.inside(capsule).dtype_name) == (
        12,
        "float32",
    )

    copies = toy_counter(folder, "toy_copies")
    before = copies.value
    run(Producer(y), PICK)
    assert copies.value == before + 1  # Of `pick`.
    run.set_output_type("numpy")
    assert run.get_output("y")[0, 0] == 8 * 9.5 + 1.5

    for device in ("cpu", "toy:0"):
        with pytest.raises(
            InputError, match=f'"x" is on toy:1, but the model is on {device}. Move'
        ):
            GraphExecutor(folder, device)(row, PICK)
    with pytest.raises(
        InputError, match=r'"x" is on DLPack device type 12, but the model is on cpu'
    ):
        GraphExecutor(folder)(Producer(row), PICK)


def test_dlpack_outputs_on_the_host_share_their_memory(folder):
    run = GraphExecutor(folder)
    expected = run(X, PICK)[0]
    run.set_output_type("dlpack")
    assert np.from_dlpack(run.get_output(0)).ctypes.data == expected.ctypes.data
    with pytest.raises(OptionError, match="'numpy', 'dlpack', 'torch'"):
        run.set_output_type("tensor")


def test_moving_takes_the_current_weights_and_frees_the_device(folder, affine):
    GraphExecutor(folder, "toy")
    gc.collect()
    live = toy_counter(folder, "toy_live_blocks")
    before, run = live.value, GraphExecutor(folder)
    run.load_params(affine.weights(2))
    for device, name in [("toy", "toy:0"), ("toy:1", "toy:1"), ("cpu", "cpu")]:
        assert run.to(device).device == name
        assert_weights_are(2, run, affine)
    assert live.value == before


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda", 'not exported for "cuda": the folder has openmp.so for "cpu", toy.so for "toy"'),
        ("toy:2", 'no device "toy:2": this machine has 2'),
        ("toy:-1", 'but got "toy:-1"'),
        ("cpu:1", 'but got "cpu:1"'),
    ],
)
def test_a_wrong_device_is_refused(folder, affine, device, message):
    run = GraphExecutor(folder)
    for attempt in (lambda: GraphExecutor(folder, device), lambda: run.to(device)):
        with pytest.raises(TargetError, match=message):
            attempt()
    assert_weights_are(1, run, affine)


def test_a_full_device_is_a_memory_error(folder, affine):
    run = GraphExecutor(folder, "toy")
    with pytest.raises(OutOfMemoryError, match="the toy is full"):
        run(np.empty((3_000_000, 8), np.float32), PICK)
    assert_weights_are(1, run, affine)


def test_a_library_may_be_named(folder, affine):
    assert_weights_are(1, GraphExecutor(folder / "toy.so", "toy").to("cpu"), affine)
    with pytest.raises(TargetError, match=r'toy.so was not exported for "cpu"'):
        GraphExecutor(folder / "toy.so", "cpu")
    for name in ("absent.so", "manifest.json"):
        with pytest.raises(FormatError, match=rf'its libraries \(.*"toy.so".* but got .*{name}'):
            GraphExecutor(folder / name)


def test_a_pickle_needs_no_folder_no_compiler_and_no_torch(copy, affine):
    run = GraphExecutor(copy)
    run.load_params(affine.weights(2))
    run.set_output_type("dlpack")
    shutil.rmtree(copy)
    script = """if True:
        import pickle, sys
        run, inputs = pickle.load(sys.stdin.buffer)
        print(run.output_type, run(*inputs)[0].memory[0, 0])
        print([name for name in ("torch", "docc.compiler", "docc.sdfg") if name in sys.modules])"""
    sent = pickle.dumps((run, affine.inputs()))
    said = subprocess.check_output([sys.executable, "-c", script], input=sent)
    assert said.split() == [b"dlpack", b"18.5", b"[]"]


def test_a_pickle_can_move_before_it_needs_its_old_device(folder, affine):
    pickled = pickle.dumps(GraphExecutor(folder, "toy:1"))
    copies = toy_counter(folder, "toy_copies")
    before = copies.value
    assert_weights_are(1, pickle.loads(pickled).to("cpu"), affine)
    assert copies.value == before
    assert pickle.loads(pickled).device == "toy:1"


def test_benchmark_uses_the_clock_of_the_device_and_leaves_out_copies(folder):
    run = GraphExecutor(folder, "toy")
    copies = toy_counter(folder, "toy_copies")
    before = copies.value
    assert run.benchmark(repeat=3, number=4).results == (250,) * 3
    assert run.benchmark(repeat=1, number=2, return_ms=False).results == (0.5,)
    assert copies.value == before + 2 * 2
    assert len(run.benchmark(repeat=2, number=3, end_to_end=True).results) == 2
    assert copies.value == before + 2 * 2 + 4 * (1 + 2 * 3)
    for wrong in ({"repeat": 0}, {"number": 1.5}, {"min_repeat_ms": float("nan")}):
        with pytest.raises(OptionError, match=next(iter(wrong))):
            run.benchmark(**wrong)


def test_the_schedule_of_a_benchmark(monkeypatch):
    events = []
    monkeypatch.setattr("time.sleep", lambda seconds: events.append(f"sleep {seconds}"))

    def clock(step):
        events.clear()
        return lambda calls: events.append(calls) or calls * step

    assert Schedule(5, 2, 0, 100, 30, 2).measure(clock(0.5)) == [0.5] * 5
    assert events == [1, 2, 2, "sleep 0.03", 2, 2, "sleep 0.03", 2]
    assert Schedule(2, 2, 10_000, 100, 0, 1).measure(clock(0.5)) == [0.5] * 2
    assert events == [1, 2, 24, 24]
    assert Schedule(2, 5, 10, 3, 0, 1).measure(clock(0)) == [0, 0]
    assert events == [1] + [5] * 8

    result = BenchmarkResult((1, 1, 4, 10), "ms")
    assert (result.min, result.max, result.median, result.mean) == (1, 10, 2.5, 4)
    assert result["median"] == 2.5 and dict(result)["results"] == result.results
    assert result.std == pytest.approx(np.std(result.results))
