"""A config with everything looked up and filled in, and what it asks of a machine."""

from dataclasses import dataclass, field
from typing import Any

from hybrid.errors import UsageError
from hybrid.pipelines import Machine
from hybrid.rl.config import RLConfig
from hybrid.rl.init import Init
from hybrid.rl.resources import Collectors, learner_gpus
from hybrid.rl.settings import PPOSettings, Preset, SACSettings, Settings
from hybrid.rl.tasks.catalogue import TaskSource
from hybrid.rl.tasks.spaces import DiscreteActions
from hybrid.rl.tasks.task import Shapes

# The rollout itself (1); packed, stored and normalised copies, each doubled by next observations (6); a minibatch (1).
_COPIES_OF_A_ROLLOUT = 8
# If no frame repeats: the rollout, in transit and joined (3), and the store, which has room for twice as many (2).
_COPIES_OF_IMAGES = 5
# The buffer (or its copy from the device), the checkpoint, and the checkpoint's copies in transit to the driver.
_COPIES_OF_REPLAY = 4
_CHECKPOINT_SECONDS = 30.0
# A checkpoint holds up the learner for a second or two per 400 MB, so at this rate they cost it 1 to 2%.
_CHECKPOINT_BYTES_PER_SECOND = 4e6


@dataclass(frozen=True)
class Experiment:
    config: RLConfig
    preset: Preset
    settings: Settings
    collectors: Collectors
    task: TaskSource
    shapes: Shapes
    description: dict[str, Any]
    earlier_updates: int = 0
    earlier_seconds: float = 0.0
    """This and `earlier_updates` are 0 unless the run is resumed."""
    origin: dict[str, Any] = field(default_factory=dict)
    is_new_rate: bool = False
    """The learning rate has been changed since the checkpoint."""
    init: Init | None = None

    def identity(self) -> dict[str, Any]:
        """The settings that must stay the same for a checkpoint to be loaded."""
        settings, shapes = self.settings, self.shapes
        network = ",".join(map(str, settings.hidden))
        if isinstance(settings, PPOSettings):
            network += f" {settings.activation}"
            if shapes.images:
                network += f" after convolutions of {','.join(map(str, settings.channels))}"
        elif isinstance(settings, SACSettings):
            critics = ",".join(map(str, settings.critic_hidden))
            network += f" (critics {critics}, {settings.atoms} atoms, action range {settings.action_range:g})"
        images = "".join(f" and {image.name} of {'×'.join(map(str, image.shape))}" for image in shapes.images)
        actions = shapes.actions
        return {
            "task": self.task.name,
            "algorithm": self.config.algo,
            "network": network,
            "observations": f"{shapes.obs_size}+{shapes.critic_obs_size - shapes.obs_size}{images}",
            "actions": f"discrete, of {actions.choices}" if isinstance(actions, DiscreteActions) else actions.size,
        }

    @property
    def replay_bytes(self) -> int:
        return self.settings.replay_bytes(self.shapes) if isinstance(self.settings, SACSettings) else 0

    @property
    def learner_memory(self) -> int:
        settings, shapes = self.settings, self.shapes
        rounds = settings.replay / self.config.learners if isinstance(settings, PPOSettings) else 1
        floats = shapes.critic_obs_size + shapes.actions.size + shapes.mask_size
        step = 4 * floats * _COPIES_OF_A_ROLLOUT + sum(image.nbytes for image in shapes.images) * _COPIES_OF_IMAGES
        return int(rounds * settings.envs * settings.horizon * step) + _COPIES_OF_REPLAY * self.replay_bytes

    @property
    def checkpoint_seconds(self) -> float:
        return self.config.checkpoint_every or max(
            _CHECKPOINT_SECONDS, self.replay_bytes / _CHECKPOINT_BYTES_PER_SECOND
        )


def check_spaces(config: RLConfig, task: str, shapes: Shapes) -> None:
    """Refuse an algorithm or a flag that does not suit the task's actions or observations."""
    is_discrete = isinstance(shapes.actions, DiscreteActions)
    if config.algo in ("fastsac", "flashsac") and (is_discrete or shapes.images):
        kind = "discrete actions" if is_discrete else "images"
        raise UsageError(f"--algo {config.algo} cannot learn from {kind}, which {task} has: use --algo ppo or appo")
    if is_discrete and config.initial_std is not None:
        raise UsageError(f"--initial-std is for continuous actions, and {task} has discrete ones: use --entropy")
    for flag, is_given in (("--channels", config.channels), ("--inference", config.inference != "auto")):
        if is_given and not shapes.images:
            raise UsageError(f"{flag} is for a task with images, and {task} has none")


def check_fit(experiment: Experiment, machine: Machine) -> None:
    """Refuse, by the name of the flag to change, what would fail later on. A GPU's memory is checked by its learner."""
    settings, learners = experiment.settings, experiment.config.learners
    collectors = experiment.collectors.count
    if learner_gpus(experiment.config, experiment.collectors) and 0 < machine.gpus < learners:
        raise UsageError(f"--learners {learners}: each needs a GPU, and there are {machine.gpus}")
    if isinstance(settings, PPOSettings):
        envs = settings.envs // collectors * collectors // learners if learners > 1 else settings.envs
        if settings.minibatches > envs * settings.horizon:
            raise UsageError(
                f"--minibatches {settings.minibatches}: more than the {envs} × {settings.horizon} samples "
                "that --envs and --horizon give a learner"
            )
    if sum(node.memory // experiment.learner_memory for node in machine.nodes) < learners:
        cause = f"--envs {settings.envs} and --horizon {settings.horizon}: the rollouts need"
        if (
            isinstance(settings, SACSettings)
            and 2 * _COPIES_OF_REPLAY * experiment.replay_bytes > experiment.learner_memory
        ):
            size = f"{experiment.replay_bytes / 2**30:,.1f} GiB"
            cause = f"--replay-size {settings.replay_size}: the buffer takes {size}, and with its checkpoints needs"
        each = f" for each of {learners} learners" if learners > 1 else ""
        largest = max((node.memory for node in machine.nodes), default=0)
        raise UsageError(
            f"{cause} {experiment.learner_memory / 2**30:,.1f} GiB of memory{each}, "
            f"but the largest machine has {largest / 2**30:,.1f} GiB; choose less"
        )
