import numpy as np
import pytest

from hybrid.rl.tasks.choices import Choices
from hybrid.rl.tasks.robots import QuadrupedWalk
from hybrid.rl.tasks.spaces import ActionSpace
from hybrid.rl.tasks.task import Task, TaskSetup


def make(kind=QuadrupedWalk, count=4, given=(), **options):
    return kind(TaskSetup(count, np.random.default_rng(0), choices=Choices(dict(given)), **options))


class Counter(Task):
    """Observes (steps so far, episode number) and pays 1 a step. Environment 0 terminates at its third step."""

    episode_steps = 5
    actions = ActionSpace.between([-1.0], [1.0])

    def __init__(self, setup):
        super().__init__(setup)
        self.state = np.zeros((self.count, 2))

    def reset(self, ids):
        self.state[ids, 0] = 0
        self.state[ids, 1] += 1

    def step(self, action):
        self.state[:, 0] += 1
        return np.ones(self.count), (self.state[:, 0] == 3) & (np.arange(self.count) == 0)

    def observe(self):
        return self.state


@pytest.fixture
def counter():
    return lambda count: Counter(TaskSetup(count, np.random.default_rng(0)))


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


def _guessing_game(fault=lambda: None):
    class Guess(Task):
        """Act as the observation says. The class is local, as one in a notebook would be."""

        episode_steps = 1
        actions = ActionSpace.between([-2], [2])

        def reset(self, ids):
            self.wanted = self.rng.uniform(-1, 1, (self.count, 1))

        def step(self, action):
            if self.count > 3:
                fault()
            return -np.square(action - self.wanted)[:, 0], np.ones(self.count, bool)

        def observe(self):
            return self.wanted

    return Guess


@pytest.fixture
def guessing_game():
    return _guessing_game
