import re
import shutil
from pathlib import Path

import matplotlib
import pyarrow.parquet as pq
import pytest

from hybrid.cli.main import main
from hybrid.pipelines import load

EXAMPLE = Path(__file__).parents[2] / "examples/classify.py"
PHOTOGRAPH = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")
RENAMED = {
    r"^fc": "classifier.1",
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def by_transformers(pixels):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for old, new in RENAMED.items():
        weights = {re.sub(old, new, name): array for name, array in weights.items()}
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    (model := ResNetForImageClassification(config).eval()).load_state_dict(weights)
    image = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    probability, label = model(image.permute(2, 0, 1)[None]).logits.softmax(1).max(1)
    return label.item(), probability.item()


@pytest.mark.long
def test_the_example_gives_what_transformers_does_and_names_a_file_that_is_no_image(tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(PHOTOGRAPH, photos)
    (photos / "notes.jpg").write_text("no image")
    assert main(["run", str(EXAMPLE), str(photos), "--out", str(tmp_path / "out"), "--executor", "inline"]) == 1
    assert 'notes.jpg, in stage "decode": it is not an image' in capsys.readouterr().err
    (row,) = pq.read_table(tmp_path / "out/rows").to_pylist()
    right = by_transformers(load(f"{EXAMPLE}:pixels")(PHOTOGRAPH))
    assert (row["label"], row["probability"]) == pytest.approx(right, abs=1e-4)
