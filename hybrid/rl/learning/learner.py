"""What the four algorithms share: rollouts go in, a policy comes out, and all that was learnt can be saved.

An update never waits for the device, its shapes never change, and it writes only in place. Its random numbers
are drawn beforehand. It can therefore be replayed as a CUDA graph, which must give the same result as running eagerly.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.learning import graphs
from hybrid.rl.learning.adam import Adam
from hybrid.rl.learning.networks import Network
from hybrid.rl.learning.pixels import Encoder
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout
from hybrid.rl.settings import Settings
from hybrid.rl.tasks.task import Shapes

# Each graph holds an update's activations. A fractional --update-ratio needs a few; further variants run eagerly.
_MOST_GRAPHS = 8


@dataclass(frozen=True)
class Mode:
    """How an update is computed. The default is the plain path."""

    graph: bool = False
    compiled: bool = False
    tf32: bool = False
    bfloat16: bool = False

    def __str__(self) -> str:
        names = {"graph": "CUDA graph", "compiled": "torch.compile", "tf32": "TF32", "bfloat16": "bfloat16"}
        return ", ".join(name for field, name in names.items() if getattr(self, field)) or "eager float32"


class Learner(ABC):
    """Every member of a `team` must be given the same seed, and make the same calls in the same order."""

    settings: Settings
    modules: nn.ModuleDict
    optimisers: Sequence[Adam]
    highest_rate = 1e-2
    """For a learning rate that adapts."""

    def __init__(self, shapes: Shapes, rate: float, seed: int, device: str, team: Team | None) -> None:
        self.shapes, self.seed, self.device, self.team = shapes, seed, torch.device(device), team or Team()
        self.updates = 0
        """Rounds of rollouts so far."""
        self.mode = Mode()
        precise = torch.float32 if self.device.type == "mps" else torch.float64
        self.learning_rate = torch.full((), rate, dtype=precise, device=self.device)
        self._generator = torch.Generator(self.device)
        self._graphs: dict[Hashable, graphs.Work] = {}

    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Learn from this member's share of one round of rollouts. Returns figures for the log."""
        self.launch(rollouts)
        return self.figures()

    @abstractmethod
    def launch(self, rollouts: Sequence[Rollout]) -> None:
        """Give the device all of an update's work, and do not wait for it."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """The last update's figures for the log. This is the only place that waits for the device."""

    @abstractmethod
    def policy(self) -> Policy:
        """A snapshot of the actor that needs no torch."""

    def exported_policy(self) -> Policy:
        """The one that users get, which need not be the one that explores."""
        return self.policy()

    @abstractmethod
    def _compile_losses(self, on: bool) -> None: ...

    @abstractmethod
    def _carried(self) -> list[Tensor]:
        """What the graph both reads and writes, besides the networks, the optimisers and the learning rate."""

    def use(self, mode: Mode) -> None:
        if mode.compiled != self.mode.compiled:
            self._compile_losses(mode.compiled)
        for module in self.modules.modules():
            if isinstance(module, Network | Encoder):
                module.mixed_precision = mode.bfloat16
        self.mode = mode
        self._graphs.clear()

    def _run(self, work: graphs.Work, variant: Hashable = None) -> None:
        """Run `work`, or replay its graph. `variant` is the graph's key: all that the kernels of `work` depend on."""
        with _tensor_float(self.mode.tf32):
            if self.mode.graph and variant not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                tensors = [*self._tensors().values(), self.learning_rate, *self._carried()]
                before = [tensor.clone() for tensor in tensors]
                try:
                    self._graphs[variant] = graphs.capture(work)
                finally:
                    for tensor, value in zip(tensors, before, strict=True):
                        tensor.copy_(value)
            self._graphs.get(variant, work)()

    def _random(self) -> torch.Generator:
        """Seeded by the update's number, so a resumed run draws the same numbers as an uninterrupted one."""
        (seed,) = np.random.SeedSequence([self.seed, self.updates, self.team.rank]).generate_state(1)
        return self._generator.manual_seed(int(seed))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Networks made in here depend on the seed alone, and the caller's random state is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            yield

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"modules/{name}": value for name, value in self.modules.state_dict().items()}
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.modules.named_parameters()}
        for optimiser in self.optimisers:
            for key, moments in optimiser.moments.items():
                pairs = zip(optimiser.parameters, moments, strict=True)
                tensors |= {f"adam/{names[parameter]}/{key}": moment for parameter, moment in pairs}
        return tensors

    def state(self) -> dict[str, Array]:
        """Networks, normalisers and optimisers, as plain arrays."""
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in self._tensors().items()}
        return arrays | {"updates": np.array(self.updates)}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name, tensor in self._tensors().items():
            # A checkpoint need not hold the moments of a parameter that has taken no step.
            is_unstepped = name.startswith("adam/") and name not in state
            tensor.copy_(torch.zeros(()) if is_unstepped else torch.tensor(state[name]).view_as(tensor))
        self.updates = int(state["updates"])


@contextmanager
def _tensor_float(on: bool) -> Iterator[None]:
    """The TF32 setting is process-wide, so it is restored afterwards: the inline executor runs in a user's process."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32" if on else "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
