"""Protein structures from sequences: homolog search on CPUs, overlapped with a draft model on an accelerator."""

from hybrid.fold.api import predict
from hybrid.fold.config import FoldConfig
from hybrid.fold.results import FoldResult, Row

__all__ = ["FoldConfig", "FoldResult", "Row", "predict"]
