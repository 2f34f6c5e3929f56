"""The three pictures by which a prediction is judged: pLDDT, PAE and the alignment's coverage."""

import io
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.msa import Msa, columns, distinct

MOST_MODELS = 5
# More rows than this would not show, and take long to draw.
_MOST_ROWS = 1000


def draw(ranked: list[Prediction], msa: Msa) -> dict[str, bytes]:
    """PNG images, by name."""
    shown = ranked[:MOST_MODELS]
    figures = {"plddt": _plddt(shown, msa.chains), "pae": _pae(shown, msa.chains), "coverage": _coverage(msa)}
    images = {}
    for name, figure in figures.items():
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
        images[name] = image.getvalue()
    return images


def _plddt(ranked: list[Prediction], chains: tuple[str, ...]) -> Figure:
    figure = Figure(figsize=(8, 4.5))
    axes = figure.add_subplot()
    for place, prediction in enumerate(ranked, start=1):
        label = f"rank {place}: model {prediction.model}, seed {prediction.seed}"
        axes.plot(np.arange(len(prediction.plddt)) + 1, prediction.plddt, label=label, zorder=10 - place)
    _mark_chains(axes, chains)
    axes.set(title="Predicted lDDT", xlabel="Residue", ylabel="pLDDT", ylim=(0, 100))
    axes.legend(fontsize="small")
    return figure


def _pae(ranked: list[Prediction], chains: tuple[str, ...]) -> Figure:
    figure = Figure(figsize=(1.5 + 3.2 * len(ranked), 3.6), layout="constrained")
    panels = figure.subplots(1, len(ranked), squeeze=False, sharey=True)[0]
    for place, (axes, prediction) in enumerate(zip(panels, ranked, strict=True), start=1):
        end = len(prediction.pae) + 0.5
        image = axes.imshow(prediction.pae, cmap="bwr", vmin=0, vmax=30, extent=(0.5, end, end, 0.5))
        _mark_chains(axes, chains, across=True)
        axes.set(title=f"rank {place}", xlabel="Scored residue")
    panels[0].set_ylabel("Aligned residue")
    figure.colorbar(image, ax=panels, label="Predicted aligned error (Å)")
    return figure


def _coverage(msa: Msa) -> Figure:
    """A line for each row, coloured by its identity with the query where it is aligned."""
    chains = distinct(msa.chains)
    query = np.frombuffer("".join(chains).encode(), np.uint8)
    rows = np.frombuffer("".join(columns(row) for _, row in msa.records()).encode(), np.uint8).reshape(-1, len(query))
    present = rows != ord("-")
    identity = (rows == query).sum(1) / np.maximum(present.sum(1), 1)
    # Rows that cover the same chains stay together.
    covered = np.logical_or.reduceat(present, np.cumsum([0, *map(len, chains[:-1])]), axis=1)
    order = np.lexsort([identity, *covered.T[::-1]])[:: -(-len(rows) // _MOST_ROWS)]
    figure = Figure(figsize=(8, 4.5))
    axes = figure.add_subplot()
    lines, extent = np.where(present[order], identity[order, None], np.nan), (0.5, len(query) + 0.5, 0, len(rows))
    image = axes.imshow(lines, "rainbow_r", vmin=0, vmax=1, origin="lower", extent=extent, interpolation="nearest")
    axes.plot(np.arange(len(query)) + 1, present.sum(0), color="black")
    _mark_chains(axes, chains)
    axes.set(title="Alignment coverage", xlabel="Residue", ylabel="Sequences", aspect="auto")
    figure.colorbar(image, label="Identity with the query")
    return figure


def _mark_chains(axes: Axes, chains: Iterable[str], across: bool = False) -> None:
    for end in np.cumsum([len(chain) for chain in chains])[:-1]:
        axes.axvline(end + 0.5, color="black", linewidth=1)
        if across:
            axes.axhline(end + 0.5, color="black", linewidth=1)
