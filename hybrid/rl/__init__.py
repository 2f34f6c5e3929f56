"""Robot learning: physics on CPUs, and the learner on whatever accelerator there is, or none."""

from hybrid.rl.config import RLConfig
from hybrid.rl.evaluation import Evaluation, evaluate
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.composed import TermTask
from hybrid.rl.tasks.spaces import ActionSpace, DiscreteActions
from hybrid.rl.tasks.task import Marker, MujocoTask, Task, TaskSetup
from hybrid.rl.training import Training, train

__all__ = [
    "ActionSpace",
    "DiscreteActions",
    "Evaluation",
    "ExportedPolicy",
    "Marker",
    "MujocoTask",
    "RLConfig",
    "Task",
    "TaskSetup",
    "TermTask",
    "Training",
    "evaluate",
    "terms",
    "train",
]
