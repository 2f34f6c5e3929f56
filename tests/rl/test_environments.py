import numpy as np
import pytest

from hybrid.rl.layers import Affine, Chain
from hybrid.rl.policy import GaussianPolicy
from hybrid.rl.rollout import Collector, Noise
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.classic import HalfCheetah
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import ActionSpace
from hybrid.rl.tasks.task import TaskSetup


def collect(envs, horizon):
    """With a policy whose mean action is the first observation."""
    echo = Affine(np.float32([[1], [0]]), np.float32([0]))
    policy = GaussianPolicy(2, envs.task.actions, Chain(()), echo, np.float32([-20]))
    return Collector(envs, PPOSettings(horizon=horizon, gamma=0.5), np.random.default_rng(0)).collect(policy, 0)


def test_final_and_reset_observations_are_kept_apart(counter):
    envs = Environments(counter(2))
    rollout = collect(envs, 7)

    assert rollout.terminated.T.tolist() == [[0, 0, 1, 0, 0, 1, 0], [0] * 7]
    assert rollout.truncated.T.tolist() == [[0] * 7, [0, 0, 0, 0, 1, 0, 0]]
    # The policy acts on the new episode's first observation, never on the old one's last.
    assert rollout.action[:, :, 0].T.round().tolist() == [[0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 0, 1]]
    # Every transition moves one step on, within one episode.
    assert (rollout.next_obs() - rollout.obs[:-1] == [1, 0]).all()
    assert rollout.running_return[:, 0].tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75, 1]
    assert rollout.episodes["episode_return"].tolist() == [3, 5, 3]
    assert rollout.episodes["survival"].tolist() == [0, 1, 0]


def test_task_may_reuse_its_arrays(counter):
    task, reward = counter(1), np.zeros(1)
    task.step = lambda action: (np.add(reward, 1, out=reward), np.zeros(1, bool))
    rollout = collect(Environments(task), 3)
    assert rollout.reward[:, 0].tolist() == [1, 2, 3]


def test_termination_at_the_time_limit_is_a_termination(counter):
    task = counter(2)
    task.episode_steps = 3
    envs = Environments(task)
    last = [envs.step(np.zeros((2, 1))) for _ in range(3)][-1]
    assert (last.terminated.tolist(), last.truncated.tolist()) == ([True, False], [False, True])


def test_staggered_episodes_end_apart_and_short_ones_are_not_reported(counter):
    envs = Environments(counter(5), stagger=True)
    ends = [np.flatnonzero(envs.step(np.zeros((5, 1))).truncated).tolist() for _ in range(9)]
    assert ends == [[4], [3], [2], [1], [], [4], [3], [2], [1]]
    episodes = envs.take_episodes()
    assert episodes["episode_return"][episodes["env"] > 0].tolist() == [5, 5, 5, 5]


def test_short_episodes_are_truncated_and_never_reported_even_if_they_terminate(counter):
    task = counter(5)
    step = task.step
    task.step = lambda action: (step(action)[0], np.arange(5) == 3)
    envs = Environments(task, short=2)
    ends = [np.flatnonzero(envs.step(np.zeros((5, 1))).truncated).tolist() for _ in range(5)]
    assert ends == [[], [1, 2], [], [1, 2], [0, 4]]
    assert envs.take_episodes()["env"].tolist() == [0, 4]


def test_diverged_simulation_is_reset_and_counted_and_its_neighbours_go_on(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    envs, twin = (Environments(HalfCheetah(TaskSetup(3, np.random.default_rng(0)))) for _ in range(2))
    envs.task.sim.qpos[1, 0] = 1e3  # MuJoCo's silent reset would read as a leap of a kilometre.
    envs.task.sim.qvel[1] = 1e12
    step, expected = envs.step(np.zeros((3, 6))), twin.step(np.zeros((3, 6)))

    assert envs.diverged == 1
    assert step.terminated.tolist() == [False, True, False]
    assert step.reward.tolist() == [expected.reward[0], 0, expected.reward[2]]
    np.testing.assert_array_equal(envs.obs[::2], twin.obs[::2])
    assert not envs.step(np.zeros((3, 6))).terminated.any()
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_observation_that_is_not_finite_never_reaches_a_rollout(counter, bad):
    envs = Environments(counter(2))
    envs.task.state[1, 0] = bad
    rollout = collect(envs, 2)
    assert rollout.diverged == 1
    assert np.isfinite(rollout.obs).all() and np.isfinite(rollout.final_obs).all()


def test_policy_units_span_bounded_actions_and_pass_unbounded_ones():
    space = ActionSpace.between([0, -np.inf, 2], [10, np.inf, np.inf])
    assert space.from_units(np.array([[-1, -7, -7], [0, 0, 0], [3, 7, 7]])).tolist() == [
        [0, -7, 2],
        [5, 0, 2],
        [10, 7, 9],
    ]


def test_noise_is_held_for_runs_that_follow_an_inverse_square_law():
    noise = Noise(50, 2, 16, np.random.default_rng(0))
    values = np.array([noise() for _ in range(4000)])
    runs = np.concatenate([np.diff(np.flatnonzero(np.diff(values[:, env, 0]))) for env in range(50)])
    law = np.arange(1, 17) ** -2.0
    assert np.bincount(runs)[1:] / len(runs) == pytest.approx(law / law.sum(), rel=0.2)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_history_kept_in_observe_holds_each_frame_once(counter, in_place):
    class Remembering(type(counter(1))):
        def __init__(self, setup):
            super().__init__(setup)
            self.history = np.zeros((self.count, 3))

        def reset(self, ids):
            super().reset(ids)
            self.history[ids] = -1

        def observe(self):
            shifted = np.c_[self.history[:, 1:], self.state[:, 0]]
            if in_place:
                self.history[:] = shifted
            else:
                self.history = shifted
            return self.history

    def expected(age):
        return [max(age - back, -1) for back in (2, 1, 0)]

    envs = Environments(Remembering(TaskSetup(4, np.random.default_rng(0))), stagger=True)
    for _ in range(60):
        ages = envs.task.state[:, 0] + 1
        step = envs.step(np.zeros((4, 1)))
        assert envs.obs.tolist() == list(map(expected, envs.task.state[:, 0]))
        assert step.final_obs.tolist() == list(map(expected, ages[step.terminated | step.truncated]))
