"""Exported ResNet-18 and BERT match eager, from Python without torch and from C++.

DOCC_TEST_PYTHON names the interpreter of an environment that has only docc-core. Without it, this
one is used with torch hidden. DOCC_TEST_BERT_LAYERS=12 makes the model BERT-base.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from torch.export import Dim

import docc.pytorch
from docc.compiler.linking import HEADERS

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
from docc.runtime import GraphExecutor

for output in GraphExecutor(sys.argv[1], "cpu")(*map(np.load, sys.argv[2:])):
    sys.stdout.buffer.write(output.tobytes())
"""


@pytest.fixture(autouse=True)
def _inference(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpp") / "check"
    source = Path(__file__).with_name("export_check.cpp")
    subprocess.run(["g++", "-std=c++17", f"-I{HEADERS}", source, "-o", program, "-ldl"], check=True)

    def check(folder, inputs, outputs):
        python = [os.environ.get("DOCC_TEST_PYTHON", sys.executable), "-c", WITHOUT_TORCH, folder]
        native = [program, folder]
        for n, array in enumerate(x.numpy() for x in inputs):
            np.save(f"{n}.npy", array)
            array.tofile(f"{n}.raw")
            python.append(f"{n}.npy")
            native += map(str, (f"{n}.raw", array.dtype, array.ndim, *array.shape))
        expected = torch.cat([output.flatten() for output in outputs]).numpy()
        for command in (python, native):
            got = np.frombuffer(subprocess.check_output(command), np.float32)
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    return check


def test_resnet18(check):
    model, images = torchvision.models.resnet18(), torch.randn(1, 3, 224, 224)
    model(torch.randn(2, 3, 64, 64))  # Gives batch norm statistics that are not 0 and 1.
    folder = docc.pytorch.export(model.eval(), (images,), "model").rename("moved")
    assert (folder / "openmp.so").stat().st_size < 1 << 20
    check(folder, [images], [model(images)])


def test_bert_with_dynamic_batch_and_length(check):
    layers = int(os.environ.get("DOCC_TEST_BERT_LAYERS", 2))
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers)).eval()

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, length // 2 + 1 :] = 0
        return {"input_ids": torch.randint(30_000, (batch, length)), "attention_mask": mask}

    dims = {0: Dim("batch"), 1: Dim("length", max=512)}
    example = inputs(1, 32)
    folder = docc.pytorch.export(model, example, "model", ["openmp"], dict.fromkeys(example, dims))
    for batch, length in [(1, 1), (1, 128), (3, 17)]:
        given = inputs(batch, length)
        check(folder, given.values(), model(**given).to_tuple())


SIDES = ({2: Dim("height", min=64, max=2048), 3: Dim("width", min=64, max=2048)},)


def test_dinov2_at_the_size_for_which_it_has_a_branch(check):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 1}
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=518, **sizes)).eval()
    folder = docc.pytorch.export(model, torch.randn(1, 3, 224, 280), "model", None, SIDES)
    for size in [(518, 518), (518, 520), (64, 300)]:
        image = torch.randn(1, 3, *size)
        check(folder, [image], model(image).to_tuple())


def test_torchvisions_resize_in_either_orientation(check):
    steps = torchvision.transforms.Resize(256), torchvision.transforms.CenterCrop(224)
    model = torch.nn.Sequential(*steps, torch.nn.Conv2d(3, 4, 16, 16))
    folder = docc.pytorch.export(model, torch.rand(1, 3, 300, 400), "model", None, SIDES)
    for size in [(481, 640), (333, 100), (256, 301), (303, 256), (90, 90)]:
        photo = torch.rand(1, 3, *size)
        check(folder, [photo], [model(photo)])
