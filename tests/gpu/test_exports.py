"""An export holds its device code, and runs from Python and from C++."""

import os
import subprocess

import numpy as np
import pytest

from docc.builder import Builder
from docc.errors import DoccError
from docc.runtime import GraphExecutor

MAIN = """
#include <cstdio>
#include <docc.hpp>

int main(int, char **arguments) try {
  auto module = docc::Module::load(arguments[1], "cpu");
  module.to(arguments[2]);
  std::vector<float> x(3 * 8, 2.0f);
  auto y = module.forward({docc::Tensor::view(x.data(), {3, 8}).to(arguments[2])});
  std::printf("%g", y[0].to("cpu").data<float>()[14]);
} catch (const docc::Error &error) {
  std::printf("%s", error.what());
}
"""


@pytest.fixture
def folder(target, tmp_path):
    torch = pytest.importorskip("torch")
    from docc.pytorch import export

    model = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.ReLU())
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(40.0).reshape(5, 8) - 20)
        model[0].bias.fill_(1)
    shapes = [{0: torch.export.Dim("batch")}]
    targets = ["sequential", f"{target.name}:{target.gpu.name}"]
    return export(model, (torch.ones(2, 8),), tmp_path / "model", targets, shapes)


def expected(x):
    return np.maximum(x @ (np.arange(40.0).reshape(5, 8) - 20).T + 1, 0)


def test_graph_executor_and_cpp(folder, target, _driver, tmp_path, monkeypatch):
    run = GraphExecutor(folder, f"{target.name}:{1 if _driver else 0}")
    for batch in (1, 70, 70, 70):
        x = np.random.default_rng(batch).standard_normal((batch, 8), np.float32)
        np.testing.assert_allclose(run(x)[0], expected(x), atol=1e-4)
    with pytest.raises(DoccError, match="63"):
        GraphExecutor(folder, f"{target.name}:63")

    program = tmp_path / "main"
    command = ["g++", "-std=c++17", f"-I{folder}/include", "-x", "c++", "-", "-o", program, "-ldl"]
    subprocess.run(command, input=MAIN, text=True, check=True)

    def printed():
        return subprocess.check_output([program, folder, target.name], text=True)

    assert float(printed()) == expected(np.full((3, 8), 2))[2, 4] > 0
    monkeypatch.setenv(target.vendor.variable, "/nowhere/driver.so")
    assert f"found no {target.name} driver" in printed()


def test_builder(target):
    b = Builder("add_sqrt")
    b.output(b.input("x") + b.sqrt(b.input("y")))
    y = np.array([1, 4, 9, 16], np.float32)
    program = b.build(target=target.name, shapes={"x": (4,)}, params={"y": y})
    np.testing.assert_array_equal(program(y)[0], [2, 6, 12, 20])


def test_an_empty_past(target, tmp_path):
    torch = pytest.importorskip("torch")
    from docc.pytorch import export

    class Attend(torch.nn.Module):
        def forward(self, x, past):
            keys = torch.cat([past * 2, x])
            return (x @ keys.T).softmax(-1) @ keys, past + 1

    x, shapes = torch.randn(3, 8), ({}, {0: torch.export.Dim("past", min=0)})
    targets = [f"{target.name}:{target.gpu.name}"]
    folder = export(Attend(), (x, torch.ones(0, 8)), tmp_path / "model", targets, shapes)
    run = GraphExecutor(folder, target.name)
    for past in (torch.randn(count, 8) for count in (0, 5, 0, 0)):
        torch.testing.assert_close([*map(torch.tensor, run(x, past))], Attend()(x, past))


@pytest.mark.parametrize("spec", [os.environ.get("DOCC_TEST_GPU", "cuda:sm_90")])
def test_paths_recurrence_and_random_numbers(target, tmp_path):
    torch = pytest.importorskip("torch")
    from docc.pytorch import export

    class Noisy(torch.nn.GRU):
        def forward(self, x):
            y = super().forward(x)[0] if x.shape[0] > 3 else x
            return y + torch.randn_like(y), torch.multinomial(x.abs(), 1), torch.randint(9, (70,))

    shapes = ({0: torch.export.Dim("length", min=2)},)
    targets = ["sequential", f"{target.name}:{target.gpu.name}"]
    folder = export(Noisy(4, 4), torch.ones(5, 4), tmp_path / "model", targets, shapes)
    on_cpu, on_gpu = (GraphExecutor(folder, device) for device in ("cpu", target.name))
    on_cpu.seed(7), on_gpu.seed(7)
    for x in (torch.randn(length, 4) for length in (2, 6, 6)):
        torch.testing.assert_close(on_gpu(x), on_cpu(x))


def test_sizes_that_depend_on_data_are_refused_by_name(tmp_path):
    torch = pytest.importorskip("torch")
    from docc.pytorch import export

    class Picking(torch.nn.RNN):
        def forward(self, x, lengths):
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
            return super().forward(packed)[1] * lengths[0].item(), x.unique()

    inputs = torch.ones(3, 2, 4), torch.tensor([3, 1])
    with pytest.raises(DoccError, match=r"(?s)nonzero.*which cuda cannot.*unique") as refusal:
        export(Picking(4, 4), inputs, tmp_path, ["cuda:sm_90"])
    assert str(refusal.value).count(f"at {__file__}") == str(refusal.value).count("cannot run") == 2


@pytest.mark.parametrize("spec", [os.environ.get("DOCC_TEST_GPU", "cuda:sm_90")])
def test_audio_photos_detection_and_small_matrices(target, tmp_path):
    torch, torchvision = map(pytest.importorskip, ("torch", "torchvision"))
    from docc.pytorch import export

    class Assorted(torch.nn.Module):
        def forward(self, x, photo, boxes):
            spectrum = torch.fft.rfft(x.reshape(2, -1))
            return (
                torch.fft.irfft(spectrum * spectrum.abs().tanh()),
                torch.nn.functional.interpolate(photo, (3, 5), mode="bilinear", antialias=True),
                torchvision.ops.roi_align(x, boxes, 2, sampling_ratio=2),
                torchvision.ops.deform_conv2d(x, x.flip(2), x[:, :, :1, :1]),
                torch.linalg.inv(x[0, 0, :3, :3] + 4 * torch.eye(3)),
            )

    torch.manual_seed(0)
    photo, boxes = torch.randint(256, (1, 3, 9, 11)).byte(), torch.tensor([[0, 1, 0.5, 5, 6.0]])
    inputs = torch.randn(1, 2, 8, 9), photo, boxes
    folder = export(Assorted(), inputs, tmp_path / "model", [f"{target.name}:{target.gpu.name}"])
    got = tuple(map(torch.tensor, GraphExecutor(folder, target.name)(*inputs)))
    torch.testing.assert_close(got, Assorted()(*inputs))


def test_pasted_masks_and_groups_that_vary(target, tmp_path):
    torch, torchvision = map(pytest.importorskip, ("torch", "torchvision"))
    from docc.pytorch import export

    class Paster(torch.nn.BatchNorm2d):
        def forward(self, x, boxes):
            count, x = x.shape[0], super().forward(x)
            masks = torch.conv2d(x.reshape(1, count * 2, 6, 6), x[:, :, :2, :3], groups=count)
            masks = masks[0, :, None, :4].sigmoid()
            return torchvision.models.detection.transform.paste_masks_in_image(
                masks, boxes, (9, 13)
            )

    def inputs(count):
        corners = (torch.rand(count, 2, 2) * torch.tensor([13, 9])).sort(1).values
        return torch.randn(count, 2, 6, 6), corners.flatten(1)

    torch.manual_seed(0)
    model, shapes = Paster(2).eval(), [{0: torch.export.Dim("count", min=2, max=9)}] * 2
    model.running_mean.normal_(), model.running_var.uniform_(1, 2)
    targets = [f"{target.name}:{target.gpu.name}"]
    run = GraphExecutor(export(model, inputs(3), tmp_path / "model", targets, shapes), target.name)
    for given in map(inputs, (2, 5)):
        torch.testing.assert_close(torch.tensor(run(*given)[0]), model(*given))
