"""Finding DeepMind's parameter files."""

import zipfile
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.pipelines import content_id

# Only the monomer network embeds residue offsets under the first name, and only the multimer under the second.
_MARKS = {False: "/pair_activiations//", True: "/position_activations//"}
_GET_THEM = "get the parameters with: hybrid download alphafold2"


def model_name(model: int, multimer: bool) -> str:
    return f"model_{model}_{'multimer_v3' if multimer else 'ptm'}"


def find_parameters(folder: Path, model: int, multimer: bool) -> Path:
    """The file in `folder`, or in its `params`, where AlphaFold and ColabFold keep it."""
    name = f"params_{model_name(model, multimer)}.npz"
    try:
        for path in (folder / name, folder / "params" / name):
            if path.is_file():
                return path
    except OSError as error:
        raise UsageError(f"--weights {folder}: {error.strerror}") from error
    raise UsageError(f"--weights {folder}: there is no {name}; choose others with --models, or {_GET_THEM}")


def parameters_id(path: Path, multimer: bool, templates: bool = False) -> str:
    """An id of the file's content, from the checksums in its index, so that gigabytes need not be read for it."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = sorted((entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist())
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is cut off or damaged; delete it and {_GET_THEM}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    for mark in (_MARKS[multimer], "/predicted_aligned_error_head/", *["/template_embedding/"] * templates):
        if not any(mark in name for name, _, _ in arrays):
            raise UsageError(f"{path} does not hold the model that its name says; {_GET_THEM}")
    return content_id(arrays)
