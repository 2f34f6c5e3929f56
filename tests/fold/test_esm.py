import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from scipy.special import expit

from hybrid.errors import UsageError
from hybrid.fold.draft import esm
from hybrid.fold.draft.weights import REPOSITORIES, find_checkpoint

pytestmark = pytest.mark.long

SEQUENCES = ["MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE", "ACDEFGHIKLMNPQRSTVWYX", "GA"]


def test_padded_batch_matches_transformers_on_each_sequence_alone(checkpoint):
    logits = esm.contact_logits(esm.load_parameters(checkpoint), esm.tokenize([*SEQUENCES, ""], 64))
    assert np.isfinite(logits).all()
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORIES["8M"])
    model = transformers.EsmModel.from_pretrained(REPOSITORIES["8M"], attn_implementation="eager").eval()
    for sequence, padded in zip(SEQUENCES, np.asarray(logits), strict=False):
        tokens = tokenizer(sequence, return_tensors="pt")
        with torch.no_grad():
            expected = model.predict_contacts(tokens["input_ids"], tokens["attention_mask"])[0].numpy()
        np.testing.assert_allclose(expit(padded[: len(sequence), : len(sequence)]), expected, atol=1e-4, rtol=0)


def test_a_folder_of_weights_is_checked(checkpoint, tmp_path):
    assert find_checkpoint(str(checkpoint.parent)) == checkpoint
    (tmp_path / "model.safetensors").write_bytes(checkpoint.read_bytes()[:100_000])
    with pytest.raises(UsageError, match="download it again"):
        find_checkpoint(str(tmp_path))
    save_file({"weight": np.zeros(3)}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="not a published ESM-2 checkpoint"):
        find_checkpoint(str(tmp_path))
