"""Finding ESM-2's weights: on Hugging Face by size, or in a folder."""

from pathlib import Path

from hybrid.console import hush_libraries, say
from hybrid.errors import HybridError, UsageError

CHECKPOINT = "model.safetensors"
REPOSITORIES = {
    "8M": "facebook/esm2_t6_8M_UR50D",
    "35M": "facebook/esm2_t12_35M_UR50D",
    "150M": "facebook/esm2_t30_150M_UR50D",
    "650M": "facebook/esm2_t33_650M_UR50D",
}


def find_checkpoint(esm: str, quiet: bool = True) -> Path:
    """The weights of a size in `REPOSITORIES`, downloaded if this machine lacks them, or those in the folder `esm`."""
    if esm not in REPOSITORIES:
        return _checked(Path(esm) / CHECKPOINT)

    hush_libraries()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = REPOSITORIES[esm]
    if isinstance(cached := try_to_load_from_cache(repository, CHECKPOINT), str):
        return _checked(Path(cached))
    say(f"downloading {repository} from Hugging Face, once", quiet=quiet)
    try:
        return _checked(Path(hf_hub_download(repository, CHECKPOINT)))
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise HybridError(
            f"cannot download {repository}: {cause}\nTry again, or pass --esm a folder that holds its {CHECKPOINT}"
        ) from error


def _checked(path: Path) -> Path:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np") as file:
            names = set(file.keys())
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}; delete it and download it again") from error
    if (
        not {"esm.contact_head.regression.weight", "esm.encoder.layer.0.attention.self.rotary_embeddings.inv_freq"}
        <= names
    ):
        raise UsageError(f"{path} is not a published ESM-2 checkpoint with a contact head")
    return path
