"""What `plan` gives, and how it reads."""

import math
from dataclasses import dataclass

from hybrid.console import counted, duration, number


@dataclass(frozen=True, kw_only=True)
class StageUse:
    device: str
    replicas: int
    """The most at any time."""
    busy: float
    """The share of its replicas' lifetime that they spend in calls."""
    cores: float
    gpus: float
    """Both are the mean in use over the whole run."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    cpus: int
    gpus: int
    items: int
    unit: str
    seconds: float
    """The makespan, as `wall_seconds` in `summary.json` counts it."""
    stages: dict[str, StageUse]
    driver_busy: float
    driver_cores: float
    """The cores of such work that one driver could keep busy, with calls of this size."""
    cpus_per_gpu: float | None
    """The cores that keep one GPU fed, with the accelerator stage's own. None if no stage is on a GPU."""
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        width = max(len("stage"), *map(len, self.stages))
        machine = f"{counted(self.cpus, 'core')} and {counted(self.gpus, 'GPU')}"
        reach = round(float(f"{self.driver_cores:.2g}"))
        lines = [
            f"Prediction, not a measurement: {self.items:,} {self.unit} on {machine}",
            "",
            f"makespan: {duration(self.seconds)} ({self.seconds:.1f} s)"
            if self.seconds >= 120
            else f"makespan: {self.seconds:.1f} s",
            "",
            f"{'stage':<{width}}  device  replicas  busy  cores in use",
            *(
                f"{name:<{width}}  {use.device:<6}  {use.replicas:>8,}  {use.busy:>4.0%}  {use.cores:>12,.1f}"
                for name, use in self.stages.items()
            ),
            "",
            f"utilisation: {', '.join(self._utilisation())}",
            f"one driver can keep about {counted(reach, 'core')} busy with this work",
        ]
        if self.cpus_per_gpu is not None:
            needed = counted(math.ceil(self.cpus_per_gpu * self.gpus), "core")
            lines.append(
                f"CPUs per GPU: {number(self.cpus_per_gpu)}, so {needed} would keep {counted(self.gpus, 'GPU')} fed"
            )
        return "\n".join([*lines, "", "Assumptions:", *(f"- {assumption}" for assumption in self.assumptions)])

    def _utilisation(self) -> list[str]:
        # An accelerator stage never waits for a core, so on a small machine more may be held than there are.
        shares = {"cores": min(1.0, sum(stage.cores for stage in self.stages.values()) / self.cpus)}
        if self.gpus:
            shares["GPUs"] = sum(stage.gpus for stage in self.stages.values()) / self.gpus
        return [f"{name} {share:.0%}" for name, share in (shares | {"the driver": self.driver_busy}).items()]
