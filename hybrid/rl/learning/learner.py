"""What the four algorithms share: rollouts go in, a policy comes out, and all that was learnt can be saved."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from hybrid.rl.arrays import Array
from hybrid.rl.learning.networks import Network
from hybrid.rl.learning.team import Team
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout
from hybrid.rl.tasks.task import Shapes


class Learner(ABC):
    """Every member of a `team` must be given the same seed, and make the same calls in the same order."""

    modules: nn.ModuleDict
    optimisers: Sequence[torch.optim.Optimizer]

    def __init__(self, shapes: Shapes, seed: int, device: str, team: Team | None) -> None:
        self.shapes, self.seed, self.device, self.team = shapes, seed, torch.device(device), team or Team()
        self.updates = 0
        """Rounds of rollouts so far."""

    @abstractmethod
    def update(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """Learn from this member's share of one round of rollouts. Returns figures for the log."""

    @abstractmethod
    def policy(self) -> Policy:
        """A snapshot of the actor that needs no torch."""

    @abstractmethod
    def use_compiler(self, on: bool) -> None: ...

    @abstractmethod
    def rehearse(self) -> Tensor:
        """The loss of a batch of made-up samples, so that it and its gradient can be timed."""

    def use_mixed_precision(self, on: bool) -> None:
        for module in self.modules.modules():
            if isinstance(module, Network):
                module.mixed_precision = on

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Networks made in here depend on the seed alone, and the caller's random state is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            yield

    def _optimised(self, optimiser: torch.optim.Optimizer) -> list[tuple[str, Tensor]]:
        names = {parameter: name for name, parameter in self.modules.named_parameters()}
        return [(names[parameter], parameter) for group in optimiser.param_groups for parameter in group["params"]]

    def state(self) -> dict[str, Array]:
        """Networks, normalisers and optimisers, as plain arrays."""
        tensors = {f"modules/{name}": value for name, value in self.modules.state_dict().items()}
        for optimiser in self.optimisers:
            for name, parameter in self._optimised(optimiser):
                tensors |= {f"adam/{name}/{key}": value for key, value in optimiser.state.get(parameter, {}).items()}
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        return arrays | {"updates": np.array(self.updates)}

    def restore(self, state: Mapping[str, Array]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): torch.tensor(state[key]) for key in state if key.startswith(prefix)}

        self.modules.load_state_dict(under("modules/"))
        for optimiser in self.optimisers:
            names = [name for name, _ in self._optimised(optimiser)]
            moments = {index: found for index, name in enumerate(names) if (found := under(f"adam/{name}/"))}
            optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
        self.updates = int(state["updates"])
