"""A release's exports, through all of today's `GraphExecutor` and the `docc` command."""

import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from docc.cli import main
from docc.errors import FormatError, InputError, OutOfRangeError, TargetError
from docc.runtime import GraphExecutor

from .checks import DOCC, assert_close, assert_same, output_of, write_safetensors


@pytest.fixture
def run(export):
    return GraphExecutor(export.folder, "cpu")


def by_name(export, inputs):
    return dict(zip(export.description["input_names"], inputs, strict=True))


def test_the_description_and_the_weights(export, run):
    assert {key: getattr(run, key) for key in export.description} == export.description
    assert (run.device, run.output_type) == ("cpu", "numpy")
    assert list(run.params) == list(export.params)
    assert_same(run.params.values(), export.params.values())


def test_calls_by_position_and_by_name(export, run):
    results = [run(*inputs) for inputs, _ in export.calls]
    for (inputs, outputs), result in zip(export.calls, results, strict=True):
        assert_same(result, outputs)
        assert_same(run(**dict(reversed(by_name(export, inputs).items()))), outputs)
        run.infer(*inputs)
        assert_same(run.get_outputs(), outputs)


def test_kept_inputs(export, run):
    inputs, outputs = export.calls[1]
    for name, value in by_name(export, inputs).items():
        run.set_input(name, value)
    run.run()
    assert_same([run.get_output(name) for name in run.output_names], outputs)
    run.run(**by_name(export, export.inputs))
    run.get_output(0, out := np.empty_like(export.outputs[0]))
    assert_same([out], export.outputs[:1])


def test_wrong_inputs_are_refused(export, run):
    for inputs in [*export.refused, []]:
        with pytest.raises(InputError):
            run(*inputs)
    assert_same(run(*export.inputs), export.outputs)


@pytest.mark.parametrize("form", ["dict", "path", "bytes"])
def test_new_weights(export, run, form):
    path = write_safetensors(export.new_params, "new.safetensors")
    run.load_params({"dict": export.new_params, "path": path, "bytes": path.read_bytes()}[form])
    assert_same(run(*export.inputs), export.new_outputs)
    assert_same([run.params[name] for name in export.new_params], export.new_params.values())

    with pytest.raises(InputError):
        run.load_params({name: np.zeros((7, 7, 7), np.float32) for name in export.new_params})
    assert_same(run(*export.inputs), export.new_outputs)
    run.load_params(export.folder / "weights.safetensors")
    assert_same(run(*export.inputs), export.outputs)


def test_a_weights_file_of_the_users_own_in_the_folder(export):
    shutil.copytree(export.folder, "moved")
    write_safetensors(export.params | export.new_params, "moved/weights.safetensors")
    assert_same(GraphExecutor("moved")(*export.inputs), export.new_outputs)


def test_tied_weights_go_by_either_name(release):
    export = release.export("tied")
    run, (weight,) = GraphExecutor(export.folder), export.new_params.values()
    run.load_params({"head.weight": weight})
    assert_same(run(*export.inputs), export.new_outputs)
    with pytest.raises(InputError):
        run.load_params({"head.weight": weight, "embedding.weight": weight + 1})


def test_an_index_out_of_range(release):
    with pytest.raises(OutOfRangeError):
        GraphExecutor(release.export("tied").folder)(np.int64([1, 11]))


def test_the_releases_pickle(export):
    assert_same(pickle.loads(export.pickled)(*export.inputs), export.new_outputs)


def test_a_pickle_of_today_needs_no_folder(export):
    run = GraphExecutor(shutil.copytree(export.folder, "moved"))
    run.load_params(export.new_params)
    pickled = pickle.dumps(run)
    shutil.rmtree("moved")
    assert_same(pickle.loads(pickled)(*export.inputs), export.new_outputs)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_benchmark(run, end_to_end):
    result = run.benchmark(repeat=3, number=2, end_to_end=end_to_end)
    assert len(result.results) == 3 and result.std >= 0
    assert 0 < result.min <= min(result.median, result.mean) <= result.max


@pytest.mark.parametrize("kind", ["torch", "dlpack"])
def test_tensors_of_pytorch(release, kind):
    export = release.export("several")
    run = GraphExecutor(export.folder)
    run.set_output_type(kind)
    outputs = run(*map(torch.from_numpy, export.inputs))
    assert isinstance(outputs[0], torch.Tensor) == (kind == "torch")
    assert_same([np.from_dlpack(output) for output in outputs], export.outputs)


def test_threads(release):
    export = release.export("dynamic")
    run, calls = GraphExecutor(export.folder), export.calls * 10
    run.threads = 3
    assert run.threads == 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: run(*call[0]), calls))
    for result, (_, outputs) in zip(results, calls, strict=True):
        assert_close(result, outputs)


@pytest.mark.parametrize("library", ["openmp.so", "sequential.so"])
def test_one_library_by_its_path(release, library):
    export = release.export("libraries")
    assert_close(GraphExecutor(export.folder / library)(*export.inputs), export.outputs)


def test_on_a_gpu(release, gpu):
    export = release.export("libraries")
    run = GraphExecutor(export.folder, "cuda:1")
    assert_close(run(*export.inputs), export.outputs)
    assert run.device == "cuda:1" and gpu.panel.launches > 0
    run.load_params(export.new_params)
    assert_same(run.to("cpu")(*export.inputs), export.new_outputs)
    assert_close(run.to("cuda")(*export.inputs), export.new_outputs)


def test_a_device_that_was_not_exported(release):
    with pytest.raises(TargetError, match="rocm"):
        GraphExecutor(release.export("static").folder, "rocm")


@pytest.mark.parametrize("file", ["manifest.json", "weights.safetensors", "openmp.so"])
def test_a_truncated_file_is_refused(release, tmp_path, file):
    path = shutil.copytree(release.export("static").folder, tmp_path / "cut") / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FormatError):
        GraphExecutor("cut")


def test_the_command(export, capsys):
    def docc(command, *arguments):
        assert main([command, str(export.folder), *arguments]) == 0
        return capsys.readouterr().out

    def results():
        saved = [np.load(f"results/output{n}.npy") for n in range(len(export.outputs))]
        # NumPy saves bfloat16 as two plain bytes.
        return [x.view(export.outputs[0].dtype) if x.dtype.kind == "V" else x for x in saved]

    manifest = json.loads((export.folder / "manifest.json").read_text())
    assert manifest.items() <= json.loads(docc("inspect", "--json")).items()
    listing, names = docc("inspect", "--weights"), export.description["input_names"]
    assert [x for x in (*names, *export.params, *manifest["conditions"]) if x not in listing] == []

    files = [f"input{n}.npy" for n in range(len(names))]
    for file, value in zip(files, export.inputs, strict=True):
        np.save(file, value)
    docc("run", *files, "-o", "results")
    assert_same(results(), export.outputs)
    write_safetensors(export.new_params, "new.safetensors")
    named = [f"{name}={file}" for name, file in zip(names, files, strict=True)]
    docc("run", *named, "--params", "new.safetensors", "-o", "results")
    assert_same(results(), export.new_outputs)
    assert "median" in docc("bench", "--repeat", "2", "--min-repeat-ms", "1")


def test_the_command_in_a_process_of_its_own(release):
    export = release.export("static")
    np.save("x.npy", export.inputs[0])
    output_of(DOCC, "run", export.folder, "x.npy", "-o", "y.npy")
    assert_same([np.load("y.npy")], export.outputs)


def test_the_release_runs_todays_export(release, todays_export):
    np.save("x.npy", np.float32([1, 2]))
    command = "from docc.cli import main; raise SystemExit(main())"
    output_of(sys.executable, "-c", command, "run", todays_export, "x.npy", env=release.environment)
    assert_same([np.load("output0.npy")], [np.float32([2, 4])])
