"""Protein structures from sequences: homolog search on CPUs, overlapped with AlphaFold2 or a draft model on GPUs."""

from hybrid.fold.api import predict
from hybrid.fold.config import FoldConfig
from hybrid.fold.results import FoldResult, Row

__all__ = ["FoldConfig", "FoldResult", "Row", "predict"]
