"""The report's 3D viewer. It is py2Dmol's, which draws on a plain canvas, so it needs neither a network nor WebGL."""

import base64
import itertools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import numpy as np

from hybrid.fold.pictures import Backbone
from hybrid.runs.report import Html, Subject, tag

_STEPS_PER_ANGSTROM = 10


def option(name: str, backbone: Backbone) -> Html:
    """A structure as `viewer.js` reads it: four 16-bit integers for each residue, and each chain's length."""
    numbers = np.column_stack([backbone.facing() * _STEPS_PER_ANGSTROM, backbone.confidence]).round()
    residues = base64.b64encode(numbers.clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()).decode()
    lengths = " ".join(str(len(list(chain))) for _, chain in itertools.groupby(backbone.chains))
    return tag("option", name, data_residues=residues, data_chains=lengths)


def viewer(subject: Subject, options: Mapping[str, Html], structures: int) -> Html:
    """A click on any element whose `data-view` is one of the options' names shows that structure."""
    try:
        package = metadata.distribution("py2dmol")
    except metadata.PackageNotFoundError:
        return tag("p.note", 'For a 3D viewer, pip install "hybrid[fold]" and run hybrid report.')
    # Importing it would load IPython.
    resources = Path(str(package.locate_file("py2Dmol/resources")))
    markup, script = ((resources / name).read_text("utf-8") for name in ("viewer.html", "viewer-mol.min.js"))
    licence = "".join(f"// {line}\n" for line in (package.read_text("licenses/LICENSE") or "").splitlines())
    subject.scripts.extend([licence + script, Path(__file__).with_suffix(".js").read_text("utf-8")])
    held = f"This page holds the first {len(options):,} of {structures:,}. " if len(options) < structures else ""
    return tag(
        "div.viewer",
        tag("p", tag("select", list(options.values()), aria_label="Structure")),
        tag("div.scroll", Html(markup)),
        tag(
            "p.note",
            f"Drag to turn and scroll to zoom; drawn by py2Dmol. {held}",
            tag("label", "Open any PDB file of this run: ", tag("input", type="file", accept=".pdb")),
        ),
    )
