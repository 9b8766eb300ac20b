"""Trained weights on a real photo."""

import huggingface_hub
import safetensors.torch
import skimage.data
import torch
import torchvision


@torch.no_grad()
def test_resnet18_sees_a_cat(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCC_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    model = torchvision.models.resnet18().eval()
    file = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(file))
    imagenet = torchvision.models.ResNet18_Weights.DEFAULT
    photo = imagenet.transforms()(torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1))[None]

    compiled = torch.compile(model, backend="docc", options={"fallback": "error"})
    logits, expected = compiled(photo), model(photo)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert imagenet.meta["categories"][logits.argmax()] in ("Egyptian cat", "tabby", "tiger cat")

    with torch.profiler.profile() as profile:
        compiled(photo)
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert operators <= {"aten::empty_strided"}
