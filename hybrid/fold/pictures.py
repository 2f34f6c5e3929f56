"""Small SVG drawings of a predicted structure and of its confidence, from its PDB file."""

import base64
import json
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybrid.runs.report import Html, tag

BANDS = {"below 50": "#ff7d45", "50 to 70": "#f2cf1d", "70 to 90": "#65cbf3", "above 90": "#1f68de"}
"""The ranges of confidence, in the colours that are customary for pLDDT."""

_BAND_EDGES = (50, 70, 90)
_COLOURS = tuple(BANDS.values())
_SIDE, _MARGIN = 400, 20
_DEPTHS = 14
_MOST_BARS = _MOST_PIXELS = 100
_LARGEST_ERROR, _LARGEST_ERROR_FILE = 30.0, 10_000_000
_SURE, _UNSURE = np.array([0, 68, 27]), np.array([240, 248, 238])
# Neighbouring CA atoms lie 3.8 Å apart, and a tube of this width leaves the turns of a helix distinct.
_TUBE_ANGSTROMS = 1.1


@dataclass(frozen=True)
class Backbone:
    positions: NDArray[np.float64]
    """[residue, xyz] of the CA atoms, in Å."""
    confidence: NDArray[np.float64]
    chains: NDArray[np.str_]

    @classmethod
    def read(cls, path: Path) -> "Backbone | None":
        """None if the file is gone or holds no structure."""
        try:
            atoms = [line for line in path.read_bytes().splitlines() if line[12:16] == b" CA " and line[:4] == b"ATOM"]
            numbers = np.array(
                [[float(atom[a:b]) for a, b in ((30, 38), (38, 46), (46, 54), (60, 66))] for atom in atoms]
            )
        except (OSError, ValueError):
            return None
        if not atoms or not np.isfinite(numbers).all():
            return None
        return cls(numbers[:, :3], numbers[:, 3].clip(0, 100), np.array([chr(line[21]) for line in atoms]))

    def facing(self) -> NDArray[np.float64]:
        """The positions, turned so that the widest side faces the viewer: x to the right, y up, z towards them."""
        centred = self.positions - self.positions.mean(0)
        axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1].copy()
        # A reflection would turn every helix left-handed.
        axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
        return np.asarray(centred @ axes)


def structure_picture(backbone: Backbone) -> Html:
    """A tube through the CA atoms, coloured by confidence. Nearer parts are drawn later, each with an outline."""
    x, y, z = backbone.facing().T
    scale = (_SIDE - 2 * _MARGIN) / max(np.ptp(x), np.ptp(y), 20)
    points = np.stack([x - (x.min() + x.max()) / 2, (y.min() + y.max()) / 2 - y], 1) * scale + _SIDE / 2
    # Each residue is a curve from halfway to the one before to halfway to the one after, within its own chain.
    is_linked = (backbone.chains[1:] == backbone.chains[:-1])[:, None]
    halfway = (points[1:] + points[:-1]) / 2
    starts = np.vstack([points[:1], np.where(is_linked, halfway, points[1:])])
    ends = np.vstack([np.where(is_linked, halfway, points[:-1]), points[-1:]])
    depths = np.minimum((z - z.min()) / max(np.ptp(z), 1e-6) * _DEPTHS, _DEPTHS - 1).astype(int)
    curves: dict[int, dict[int, str]] = {depth: {} for depth in range(_DEPTHS)}
    starts, points, ends = (np.rint(array).astype(int) for array in (starts, points, ends))
    moves = np.hstack([starts, points - starts, ends - starts]).tolist()
    for depth, band, move in zip(depths.tolist(), _bands(backbone.confidence), moves, strict=True):
        curves[depth][band] = curves[depth].get(band, "") + "M{} {}q{} {} {} {}".format(*move)
    width = max(2.0, float(_TUBE_ANGSTROMS * scale))
    layers = []
    for by_band in filter(None, curves.values()):
        outline = "".join(by_band.values())
        layers.append(tag("path", d=outline, stroke="#263042", stroke_width=width * 1.35, stroke_linecap="butt"))
        layers += [tag("path", d=moves, stroke=_COLOURS[band]) for band, moves in by_band.items()]
    tube = tag("g", layers, fill="none", stroke_width=width, stroke_linecap="round")
    return tag("svg.structure", tube, viewBox=f"0 0 {_SIDE} {_SIDE}", role="img", aria_label="structure")


def confidence_plot(backbone: Backbone) -> Html:
    """A bar for each residue, or for each few, from 0 to 100. Rules mark 50, 100 and the ends of chains."""
    count = len(backbone.confidence)
    edges = np.linspace(0, count, min(count, _MOST_BARS) + 1).astype(int)
    means = np.add.reduceat(backbone.confidence, edges[:-1]) / np.diff(edges)
    bars: dict[int, str] = {}
    for index, (band, mean) in enumerate(zip(_bands(means), means.tolist(), strict=True)):
        bars[band] = bars.get(band, "") + f"M{index}.5 100V{100 - mean:.0f}"
    breaks = (np.flatnonzero(backbone.chains[1:] != backbone.chains[:-1]) + 1) / count * len(means)
    rules = f"M0 0H{len(means)}M0 50H{len(means)}" + "".join(f"M{gap:.1f} 0V100" for gap in breaks)
    return tag(
        "svg.confidence",
        [tag("path", d=moves, stroke=_COLOURS[band], shape_rendering="crispEdges") for band, moves in bars.items()],
        tag("path", d=rules, stroke="#8892a488", vector_effect="non-scaling-stroke"),
        viewBox=f"0 0 {len(means)} 100",
        preserveAspectRatio="none",
        role="img",
        aria_label="confidence by residue",
    )


def error_plot(path: Path) -> Html | None:
    """AlphaFold2's predicted aligned error, from dark at 0 Å to pale at 30. None if its file is gone or is huge."""
    try:
        if path.stat().st_size > _LARGEST_ERROR_FILE:
            return None
        errors = np.array(json.loads(path.read_bytes())["predicted_aligned_error"], float)
    except (OSError, ValueError, KeyError):
        return None
    edges = np.linspace(0, len(errors), min(len(errors), _MOST_PIXELS) + 1).astype(int)
    sums = np.add.reduceat(np.add.reduceat(errors, edges[:-1], 0), edges[:-1], 1)
    shares = np.nan_to_num(sums / np.outer(np.diff(edges), np.diff(edges)) / _LARGEST_ERROR, nan=1).clip(0, 1)
    image = _png(np.rint(_SURE + shares[..., None] * (_UNSURE - _SURE)).astype(np.uint8))
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(image).decode()}", alt="predicted aligned error")


def _png(pixels: NDArray[np.uint8]) -> bytes:
    """`pixels` is [row, column, rgb]."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def _bands(confidence: NDArray[np.float64]) -> list[int]:
    return list(np.digitize(confidence, _BAND_EDGES).tolist())
