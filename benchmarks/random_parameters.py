"""Random AlphaFold2 parameters of the full size, in a FOLDER that suits both `--weights` and ColabFold's `--data`.

python benchmarks/random_parameters.py FOLDER
"""

import sys
from pathlib import Path

from hybrid.fold.alphafold.parameters import model_name
from hybrid.fold.alphafold.random_parameters import layout, write


def make(folder):
    """Full-size parameters for model 3. The other four are links to it, since ColabFold opens all five."""
    (folder / "params").mkdir(parents=True, exist_ok=True)
    for multimer in (False, True):
        paths = {model: folder / f"params/params_{model_name(model, multimer)}.npz" for model in range(1, 6)}
        if not paths[5].exists():
            write(paths[3], layout(3, multimer), seed=0)
            for model in (1, 2, 4, 5):
                paths[model].symlink_to(paths[3].name)
    # Without these, ColabFold would try to download DeepMind's.
    for name in ("download_finished.txt", "download_complexes_multimer_v3_finished.txt"):
        (folder / "params" / name).touch()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
