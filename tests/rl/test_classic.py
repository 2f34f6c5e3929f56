import gymnasium
import numpy as np
import pytest

from hybrid.rl.tasks import classic
from hybrid.rl.tasks.task import TaskSetup

NAMES = ["InvertedPendulum", "HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"]

pytestmark = pytest.mark.filterwarnings("ignore:.*settotalmass")


@pytest.mark.parametrize("name", NAMES)
def test_matches_gymnasium_step_for_step(name):
    """Three episodes at once, from the same seeds, through terminations and the resets that follow them."""
    task = getattr(classic, name)(TaskSetup(3, np.random.default_rng(0)))
    envs = [gymnasium.make(f"{name}-v5") for _ in range(task.count)]
    seeds = iter(range(1000))

    def restart(index):
        seed = next(seeds)
        task.rng = np.random.default_rng(seed)
        task.reset(np.array([index]))
        np.testing.assert_allclose(task.observe()[index], envs[index].reset(seed=seed)[0], atol=1e-12)

    for index in range(task.count):
        restart(index)
    space, rng, terminations = envs[0].action_space, np.random.default_rng(1), 0
    for _ in range(250):
        actions = rng.uniform(space.low, space.high, (task.count, *space.shape)).astype(np.float32)
        rewards, terminated = task.step(actions)
        observations = task.observe()
        for index, env in enumerate(envs):
            obs, reward, done, _, _ = env.step(actions[index])
            np.testing.assert_array_equal(observations[index], obs)
            assert rewards[index] == pytest.approx(reward, abs=1e-6)
            assert terminated[index] == done
            if done:
                terminations += 1
                restart(index)
    assert terminations > 0 or name == "HalfCheetah"
    assert task.episode_steps == envs[0].spec.max_episode_steps
    np.testing.assert_array_equal([task.actions.low, task.actions.high], [space.low, space.high])
