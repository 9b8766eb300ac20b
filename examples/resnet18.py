"""Classify a photo with a pretrained ResNet-18, compiled by docc."""

import argparse
import io
import time
import timeit
from pathlib import Path
from urllib.request import urlopen

import skimage.data
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file

IMAGENET = torchvision.models.ResNet18_Weights.DEFAULT  # For its labels and its preprocessing.


def open_photo(source: str | None) -> Image.Image:
    if source is None:
        return Image.fromarray(skimage.data.chelsea())
    if source.startswith(("http://", "https://")):
        with urlopen(source, timeout=30) as response:
            data = response.read()
    else:
        data = Path(source).read_bytes()
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def milliseconds(model: torch.nn.Module, x: torch.Tensor) -> float:
    return 1000 * min(timeit.repeat(lambda: model(x), number=10, repeat=5)) / 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="a path or a URL; by default, a photo of a cat")
    source = parser.parse_args().photo
    try:
        x = IMAGENET.transforms()(open_photo(source))[None]
    except OSError as error:
        parser.error(f"cannot read a photo from {source}: {error}")

    model = torchvision.models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    compiled = torch.compile(model, backend="docc", options={"fallback": "error"})

    with torch.no_grad():
        started = time.perf_counter()
        logits = compiled(x)
        print(f"The first call took {time.perf_counter() - started:.1f} s.\n")
        for share, label in zip(*logits[0].softmax(0).topk(5), strict=True):
            print(f"{share:7.1%}  {IMAGENET.meta['categories'][label]}")
        error = (logits - model(x)).abs().max() / logits.abs().max()
        docc, eager = milliseconds(compiled, x), milliseconds(model, x)
    print(f"\ndocc {docc:.1f} ms, eager {eager:.1f} ms: {eager / docc:.1f} times as fast.")
    print(f"The logits differ from eager's by {error:.0e} of the largest.")


if __name__ == "__main__":
    main()
