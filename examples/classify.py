"""Classify images with ResNet-18, and write Parquet. It needs the extra `data`, torch, Pillow and safetensors.

    hybrid run examples/classify.py "photos/**/*.jpg" --out runs/photos

The weights (45 MB; Wightman, Touvron and Jégou 2021; Apache-2.0) come from the Hugging Face Hub at first use.
"""

from dataclasses import dataclass

import numpy as np

from hybrid.data import Parquet, files
from hybrid.pipelines import Failed, Pipeline, Positional

SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class Config:
    images: Positional[tuple[str, ...]]
    """Files, folders or patterns."""


def pixels(file):
    """The middle of an image, as [height, width, colour] bytes."""
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(ImageOps.fit(upright, (SIDE, SIDE), Image.Resampling.BILINEAR))


def decode(path):
    try:
        with path.open("rb") as file:
            return str(path), pixels(file)
    except OSError as error:
        return Failed(f"it is not an image that can be read: {error}")


class ResNet:
    """Each batch normalisation is folded into the convolution before it."""

    def __init__(self, device="cpu"):
        import torch
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), device=device)
        self.device, self.head, self.layers = device, (weights["fc.weight"], weights["fc.bias"]), {}
        for norm in [name.removesuffix(".running_var") for name in weights if name.endswith(".running_var")]:
            name = norm.replace("bn", "conv").replace("downsample.1", "downsample.0")
            scale = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5).sqrt()
            kernel = (weights[f"{name}.weight"] * scale[:, None, None, None]).to(memory_format=torch.channels_last)
            self.layers[name] = kernel, weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale

    def __call__(self, images):
        """Each image's ImageNet class, and its probability."""
        import torch
        from torch.nn import functional

        def convolve(name, x, stride=1):
            kernel, bias = self.layers[name]
            return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)

        x = torch.from_numpy(np.stack(images)).to(self.device) / 255
        x = ((x - x.new_tensor(MEAN)) / x.new_tensor(DEVIATION)).permute(0, 3, 1, 2)
        x = functional.max_pool2d(convolve("conv1", x, 2).relu_(), 3, 2, 1)
        for block in (f"layer{layer}.{number}" for layer in range(1, 5) for number in range(2)):
            shrinks = f"{block}.downsample.0" in self.layers
            change = convolve(f"{block}.conv2", convolve(f"{block}.conv1", x, 1 + shrinks).relu_())
            x = change.add_(convolve(f"{block}.downsample.0", x, 2) if shrinks else x).relu_()
        probabilities, labels = functional.linear(x.mean((2, 3)), *self.head).softmax(1).max(1)
        return labels.tolist(), probabilities.tolist()


class Classify:
    def setup(self, context):
        self.model = ResNet("cuda" if context.device == "gpu" else "cpu")

    def __call__(self, batch):
        paths, images = zip(*batch, strict=True)
        rows = zip(paths, *self.model(images), strict=True)
        return [{"path": path, "label": label, "probability": probability} for path, label, probability in rows]


def classify(config: Config):
    """Decode on CPUs, classify on the GPUs if there are any, and write `rows/*.parquet`."""
    pipeline = Pipeline("classify").map(decode, replicas="auto").stage(Classify(), gpus=1, replicas="auto")
    return pipeline.write(Parquet()), files(*config.images)
