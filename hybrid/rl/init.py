"""Beginning from another run's networks, which may have had other observations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.rl.arrays import Array

# These belong to the earlier reward.
_FRESH = ("modules/temperature", "modules/returns")
_INPUT_WEIGHTS = (".trunk.0.weight", ".embed.weight")
# With new inputs, the normaliser's moments count as those of this many observations, so that it adapts to them.
_MOST_OBSERVATIONS = 200_000


@dataclass(frozen=True, eq=False)
class Init:
    networks: dict[str, Array]
    earlier: Mapping[str, Any] | None = None
    present: Mapping[str, Any] | None = None
    """These are the two runs' `policy.json`, if both name all their observations."""

    def over(self, state: dict[str, Array], has_new_noise: bool) -> dict[str, Array]:
        """A new learner's `state`, with these networks. A new input gets no weight, so the policy acts as it did."""
        fresh = (*_FRESH, *["modules/actor.log_std"] * has_new_noise)
        taken = {name: array for name, array in self.networks.items() if not name.startswith(fresh)}
        if not self.earlier or not self.present or (before := _inputs(self.earlier)) == (now := _inputs(self.present)):
            return state | taken
        for name, array in taken.items():
            if name.endswith("normaliser.count"):
                taken[name] = np.minimum(array, _MOST_OBSERVATIONS)
            elif name.endswith(_INPUT_WEIGHTS) or "normaliser." in name or ".input_norm." in name:
                widths = array.shape[-1], state[name].shape[-1]
                had, has = next(pair for pair in zip(before, now, strict=True) if tuple(map(len, pair)) == widths)
                places = {column: place for place, column in enumerate(had)}
                sources = {place: places[column] for place, column in enumerate(has) if column in places}
                taken[name] = state[name] * (not name.endswith(_INPUT_WEIGHTS))
                taken[name][..., list(sources)] = array[..., list(sources.values())]
        return state | taken


def _inputs(info: Mapping[str, Any]) -> list[list[object]]:
    """A name for each column: of the actor's input, of the critic's, and of the critic's with an action."""

    def columns(layout: str, age: object) -> list[object]:
        return [(age, part["name"], index) for part in info[layout] for index in range(part["size"])]

    actor = [
        column for age in reversed(range(info["observation_history"])) for column in columns("observation_layout", age)
    ]
    critic = actor + columns("privileged_layout", "privileged")
    return [actor, critic, [*critic, *range(info["action_size"])]]
