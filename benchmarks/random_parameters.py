"""Random AlphaFold2 parameters of the full size, in a FOLDER that suits both `--weights` and ColabFold's `--data`.

python benchmarks/random_parameters.py FOLDER
"""

import sys
from pathlib import Path

from hybrid.fold.alphafold.parameters import model_name
from hybrid.fold.alphafold.random_parameters import layout, write


def make(folder):
    """Full-size parameters for model 3, and for monomer model 1, which has template layers.

    The others are links, since ColabFold opens all five.
    """
    (folder / "params").mkdir(parents=True, exist_ok=True)
    for multimer in (False, True):
        paths = {model: folder / f"params/params_{model_name(model, multimer)}.npz" for model in range(1, 6)}
        for model, path in () if paths[5].exists() else paths.items():
            source = 1 if model <= 2 and not multimer else 3
            if model == source:
                write(path, layout(model, multimer), seed=0)
            else:
                path.symlink_to(paths[source].name)
    # Without these, ColabFold would try to download DeepMind's.
    for name in ("download_finished.txt", "download_complexes_multimer_v3_finished.txt"):
        (folder / "params" / name).touch()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
