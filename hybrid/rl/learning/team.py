"""Several learners that act as one. A team of one does nothing, and costs nothing."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Team:
    """Every member must make the same calls in the same order, and each gets the same answers, bit for bit."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the members, in one exchange."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        sizes = [tensor.numel() for tensor in tensors]
        for tensor, part in zip(tensors, torch.split(flat.div_(self.size), sizes), strict=True):
            tensor.copy_(part.view_as(tensor))

    def pool(self, count: int, mean: Tensor, variance: Tensor) -> tuple[Tensor | int, Tensor, Tensor]:
        """The count, mean and variance of all the members' samples together, from those of each one's own."""
        if self.size == 1:
            return count, mean, variance
        dist.all_reduce(total := mean.new_full((), count, dtype=torch.int64))
        weight = count * self.size / total
        self.average([pooled_mean := weight * mean])
        self.average([pooled_variance := weight * (variance + (mean - pooled_mean).square())])
        return total, pooled_mean, pooled_variance

    def gather(self, rows: Tensor) -> list[Tensor]:
        """Each member's rows, which are on the CPU and may differ in number, in order of rank."""
        if self.size == 1:
            return [rows]
        counts = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(counts, torch.tensor([len(rows)]))
        parts = [rows.new_zeros(int(max(counts)), *rows.shape[1:]) for _ in range(self.size)]
        padded = torch.zeros_like(parts[0])
        padded[: len(rows)] = rows
        dist.all_gather(parts, padded)
        return [part[: int(count)] for part, count in zip(parts, counts, strict=True)]

    def share(self, value: Any) -> list[Any]:
        """Each member's value, in order of rank. It travels as JSON: torch's own way would unpickle what arrives."""
        if self.size == 1:
            return [value]
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self.gather(text)]
