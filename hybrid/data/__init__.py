"""Datasets as inputs and outputs. `docs/datasets.md` is the manual. It needs the extra `data`."""

from hybrid.data.delimited import Csv
from hybrid.data.jsonl import Jsonl
from hybrid.data.listing import files
from hybrid.data.parquet import Parquet

__all__ = ["Csv", "Jsonl", "Parquet", "files"]
