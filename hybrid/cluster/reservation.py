"""Resources for several workers, taken all at once or not at all."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any


class Reservation:
    """A Ray placement group, with a bundle for each key. `when_ready` is called from one of Ray's threads."""

    def __init__(self, bundles: Mapping[Any, dict[str, float]], when_ready: Callable[[], None]) -> None:
        from ray.util.placement_group import placement_group

        self.asked = time.monotonic()
        self._keys = list(bundles)
        self._group = placement_group(list(bundles.values()), strategy="PACK")
        self._ready = self._group.ready().future()
        self._ready.add_done_callback(lambda _: when_ready())

    @property
    def is_ready(self) -> bool:
        return bool(self._ready.done())

    def strategy(self, key: Hashable) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        return PlacementGroupSchedulingStrategy(self._group, self._keys.index(key))

    def close(self) -> None:
        from ray.util.placement_group import remove_placement_group

        remove_placement_group(self._group)
