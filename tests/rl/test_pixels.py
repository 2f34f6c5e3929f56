"""Images, from a task to the exported policy."""

import dataclasses
from functools import partial

import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from hybrid.cluster.machine import Machine, Node
from hybrid.errors import UsageError
from hybrid.pipelines.scheduler.allocation import allocate
from hybrid.rl import ActionSpace, DiscreteActions, RLConfig, Task, evaluate, train
from hybrid.rl.encoder import OnnxRuntime
from hybrid.rl.experiment import Experiment
from hybrid.rl.frames import FrameRecorder
from hybrid.rl.learning.appo import APPO
from hybrid.rl.learning.inference import TorchRuntime
from hybrid.rl.learning.ppo import PPO
from hybrid.rl.pipeline import build
from hybrid.rl.resources import Collectors, plan_collectors
from hybrid.rl.rollout import Collector, take_turns
from hybrid.rl.settings import PPOSettings
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import Image

SMALL = {"envs": 16, "horizon": 8, "channels": (4, 4, 4), "hidden": (16,), "epochs": 2, "minibatches": 2}
QUICK = {**SMALL, "learning_rate": 3e-3, "gpus": 0, "quiet": True}
INLINE = {**QUICK, "executor": "inline", "cpus": 1}
LAYOUTS = [(20, 36), (4, 20, 18), (37, 40, 3), (3, 18, 17, 3), (2, 3, 18, 17)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spotting(shape=(16, 16, 3), dtype=np.uint8):
    class Spot(Task):
        """Say which half of the image has the bright spot. The class is local, as one in a notebook would be."""

        episode_steps, actions = 10, DiscreteActions(2)

        def __init__(self, setup):
            super().__init__(setup)
            self.side = np.zeros(self.count, int)

        def reset(self, ids):
            self.side[ids] = self.rng.integers(2, size=len(ids))

        def step(self, action):
            reward = (action == self.side) * 1.0
            self.reset(np.arange(self.count))
            return reward, np.zeros(self.count, bool)

        def observe(self):
            return np.zeros((self.count, 0))

        def images(self):
            frames = np.full((self.count, *shape), 90, dtype)
            for frame, side in zip(frames, self.side, strict=True):
                frame[2 + 8 * side : 6 + 8 * side, 4:8] = 200
            return {"camera": frames}

    return Spot


class Film(Task):
    """Every image is noise but for its first pixel, which counts the episode's steps. Env 0 terminates at step 3."""

    episode_steps, actions, shape, dtype = 5, ActionSpace.between([-1], [1]), (16, 16), np.uint8

    def __init__(self, setup):
        super().__init__(setup)
        self.age, self.frames = np.zeros(self.count), np.zeros((self.count, *self.shape), self.dtype)

    def draw(self, ids):
        self.frames[ids] = self.rng.integers(256, size=(len(ids), *self.shape))
        self.frames.reshape(self.count, -1)[:, 0] = self.age

    def reset(self, ids):
        self.age[ids] = 0
        self.draw(ids)

    def step(self, action):
        self.age += 1
        self.draw(np.arange(self.count))
        return np.ones(self.count), (self.age == 3) & (np.arange(self.count) == 0)

    def observe(self):
        return self.rng.normal(5, 2, (self.count, 2))

    def privileged(self):
        return self.age[:, None]

    def images(self):
        return {"film": self.frames}


def loop(task, kind=PPO, counts=(2,), **changes):
    source, rng = find_task(task), np.random.default_rng(0)
    settings = PPOSettings(**SMALL | {"envs": sum(counts), "activation": "relu"} | changes)
    groups = [Collector(Environments(source.open(count, rng)), settings, rng) for count in counts]
    return kind(inspect_task(source)[0], settings, 0), groups


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 16, 17), 0), ((16, 17, 4), 2), ((4, 16, 17, 3), 0), ((4, 3, 16, 17), 0)]
)
def test_a_stacks_frames_are_stored_once_and_come_back_exactly(shape, axis):
    image, rng = Image("obs", shape, "uint8"), np.random.default_rng(0)
    film = rng.integers(256, size=(2, *shape[:axis], 13, *shape[axis + 1 :]), dtype=np.uint8)
    stacks = np.array([film.take(range(step, step + 4), axis + 1) for step in range(10)])
    stacks[6, 1] = 7  # As after a reset, neither this stack nor the next follows from the one before.
    recorder = FrameRecorder(image, stacks[0])
    for stack in stacks[1:]:
        recorder.add(stack, None)
    frames = recorder.frames()
    np.testing.assert_array_equal(
        frames.planes[frames.index], [image.as_planes(stack) for stack in stacks], strict=True
    )
    assert len(frames.planes) == (2 * 13 + 2 * 3) * image.frame_planes


@pytest.mark.parametrize("kind", [PPO, APPO])
def test_a_truncated_episode_bootstraps_from_its_final_image(kind):
    learner, groups = loop(Film, kind, counts=(1, 2), gamma=0.5, lam=1.0)
    encode, value, compute, seen = learner.encoder.forward, learner.critic.forward, learner.samples, []
    rollouts = take_turns(groups, learner.policy(), 0)

    def with_first_pixel(obs, images):
        return torch.cat([encode(obs, images)[:, :-1], images[0][:, 0, 0, :1].float()], dim=1)

    learner.encoder.forward = with_first_pixel
    learner.critic.forward = lambda features: 100 * features[..., -1] + 0 * value(features)
    learner.samples = lambda batch: (seen.append(compute(batch)), seen[-1])[1]
    learner.update(rollouts)
    targets = seen[0].value_target
    for env in (0, 1):
        assert targets[:3, env].tolist() == pytest.approx([1.75, 1.5, 1], abs=1e-3)
    assert targets[3:5, 2].tolist() == pytest.approx([1 + 0.5 * 251, 1 + 0.5 * 500], abs=1e-3)
    assert targets[-1, 2].item() == pytest.approx(1 + 0.5 * 300, abs=1e-3)


@pytest.mark.parametrize(("shape", "dtype"), [*((shape, np.uint8) for shape in LAYOUTS), ((16, 16, 1), np.float32)])
def test_the_learner_both_runtimes_and_the_export_agree(shape, dtype):
    learner, groups = loop(
        type("Own", (Film,), {"shape": shape, "dtype": dtype}), APPO, (2, 3), replay=2, hidden=(16, 8)
    )
    for update in range(3):
        learner.update(take_turns(groups, learner.policy(), update))
    policy, envs, (image,) = learner.policy(), groups[1].envs, learner.shapes.images
    planes = torch.tensor(np.array(image.as_planes(envs.images["film"])))
    with torch.no_grad():
        features = learner.encoder(learner.normaliser(torch.tensor(envs.obs)), [planes])
        expected = learner.actor(features)
    assert features[:, :-1].std(dim=0).max() > 0.1
    for runtime in (OnnxRuntime, partial(TorchRuntime, device="cpu")):
        np.testing.assert_allclose(
            runtime(policy.encoder).launch(envs.obs[:, :2], envs.images)(), features[:, :-1], atol=1e-4
        )
    onnx.checker.check_model(policy.to_onnx(), full_check=True)
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(policy.to_onnx()).run(None, envs.inputs())[0], expected, atol=1e-5
    )

    # The learner finds each action's own images again, in a ring of rounds from unequal collectors.
    rollouts, compute, seen = take_turns(groups, policy, 3), learner.samples, []

    def log_probs(batch):
        seen.append(learner.actor.log_prob(batch.action, learner.predict(batch)[0]))
        return compute(batch)

    learner.samples = log_probs
    learner.update(rollouts)
    np.testing.assert_allclose(seen[0][:, 5:], np.hstack([each.log_prob for each in rollouts]), atol=1e-5)


def test_one_group_steps_while_the_others_images_are_being_encoded():
    learner, groups = loop(Film, counts=(1, 2), horizon=3)
    events = []

    class Watched(OnnxRuntime):
        def launch(self, obs, images):
            events.append(f"launch {len(obs)}")
            wait = super().launch(obs, images)
            return lambda: events.append(f"step {len(obs)}") or wait()

    take_turns(groups, learner.policy(), 0, Watched)
    turn = ["step 1", "launch 1", "step 2", "launch 2"]
    assert events == ["launch 1", "launch 2", *turn, *turn, "step 1", "step 2"]


@pytest.mark.parametrize(("algo", "inference"), [("ppo", "onnx"), ("appo", "torch")])
def test_a_task_that_only_its_image_can_solve_is_learnt_resumed_and_filmed(algo, inference):
    task, options = spotting(), {"algo": algo, "inference": inference, "out": "run", **INLINE}
    first = train(task, steps=1024, **options)
    both = train(task, steps=3072, **options)
    assert (both.steps, both.metrics[7]["value_loss"]) == (3072, first.metrics[7]["value_loss"])
    assert evaluate("run", task=task, video="spot.mp4").episode_return == 10
    with imageio.get_reader("spot.mp4") as reader:
        assert [frame.shape for frame in reader] == [(16, 16, 3)] * 10
    with pytest.raises(UsageError, match="as uint8, from 0 to 255, not as float64"):
        both.policy({"camera": np.zeros((16, 16, 3))})
    with pytest.raises(UsageError, match=r"has images of .*\[20, 16, 3\]"):
        evaluate("run", task=spotting((20, 16, 3)))
    with pytest.raises(UsageError, match="convolutions of 4,4,4"):
        train(task, **options | {"channels": (8, 8, 8)})


@pytest.mark.long
def test_two_learners_and_collectors_that_take_turns_learn_it_on_ray():
    task = spotting()
    train(task, steps=4096, learners=2, collectors=2, inference="torch", out="run", **QUICK | {"envs": 17})
    assert evaluate("run", task=task).episode_return == 10


def test_a_dicts_images_and_its_other_parts_both_reach_the_policy(monkeypatch):
    class Sum(gymnasium.Env):
        action_space = spaces.Box(-2, 2, (1,))
        eye = spaces.Dict(left=spaces.Box(0, 255, (16, 16, 3), np.uint8))
        observation_space = spaces.Dict(arm=spaces.Box(-1, 1, (1,)), eye=eye, map=spaces.Box(0, 9, (3, 3), np.uint8))

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            arm, light = self.np_random.integers(2, size=2)
            self.wanted, eye = arm - light, {"left": np.full((16, 16, 3), 200 * light, np.uint8)}
            self.obs = {"arm": np.float32([arm]), "eye": eye, "map": np.zeros((3, 3), np.uint8)}
            return self.obs, {}

        def step(self, action):
            return self.obs, -abs(float(action[0]) - self.wanted), True, False, {}

    monkeypatch.setitem(gymnasium.registry, "Sum-v0", EnvSpec("Sum-v0", Sum, disable_env_checker=True))
    policy = train("Sum-v0", steps=8192, out="run", **INLINE).policy
    assert policy.inputs == {"obs/eye/left": ((16, 16, 3), "uint8"), "obs": ((10,), "float32")}
    assert [part["name"] for part in policy.info["observation_layout"]] == ["arm", "map"]
    # A policy that saw only one of the two would be off by 0.5.
    assert evaluate("run", episodes=50, video="eye.mp4").episode_return > -0.25
    with imageio.get_reader("eye.mp4") as reader:
        assert reader.get_data(0).shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("shape", "planes", "sides"),
    [((20, 19, 19), 20, (19, 19)), ((32, 32, 16), 16, (32, 32)), ((4, 96, 64, 3), 12, (96, 64))],
)
def test_the_channels_are_found(shape, planes, sides):
    assert Image("obs", shape, "uint8").as_planes(np.zeros((1, *shape))).shape == (1, planes, *sides)


def test_car_racing_gets_an_encoder():
    shapes, _ = inspect_task(find_task("CarRacing-v3"))
    assert (shapes.obs_size, shapes.images) == (0, (Image("obs", (96, 96, 3), "uint8"),))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (spotting((480, 640, 3)), "ResizeObservation"),
        (spotting((8, 8)), "sides of 16"),
        (spotting(dtype=int), "is int64"),
    ],
)
def test_an_image_that_cannot_be_encoded_is_refused(task, message):
    with pytest.raises(UsageError, match=message):
        train(task, **INLINE)


def test_a_float_image_that_is_not_finite_never_reaches_the_learner():
    learner, (group,) = loop(type("Own", (Film,), {"dtype": np.float32}))
    task, step = group.envs.task, group.envs.task.step

    def spoilt(action):
        outcome = step(action)
        task.frames[1, 5, 5] = np.nan if task.age[1] == 5 else 0
        return outcome

    task.step = spoilt
    rollout = group.collect(learner.policy(), 0)
    assert (rollout.diverged, learner.update([rollout])["skipped_steps"]) == (1, 0)


@pytest.mark.parametrize(
    ("task", "cores", "gpus", "options", "expected"),
    [
        ("ALE/Pong-v5", 16, 1, {}, Collectors(4, "torch", 4, 0.0625)),
        ("ALE/Pong-v5", 96, 2, {"learners": 2}, Collectors(8, "torch", 12, 0.0312)),
        ("ALE/Pong-v5", 16, 1, {"inference": "onnx"}, Collectors(16)),
        ("ALE/Pong-v5", 16, 0, {}, Collectors(16)),
        ("CarRacing-v3", 16, 1, {}, Collectors(16)),
    ],
)
def test_atari_collectors_share_the_learners_gpu(task, cores, gpus, options, expected):
    machine, source = Machine(cores, (Node(gpus, 2**37, cores),)), find_task(task)
    config, (shapes, description) = RLConfig(task=task, **options), inspect_task(source)
    settings = dataclasses.replace(config.settings("gpu", cores, kind="pixels"), envs=256)
    collectors = plan_collectors(config, settings, shapes, source.is_threaded, machine)
    assert collectors == expected
    graph = build(Experiment(config, "gpu", settings, collectors, source, shapes, description)).graph
    stages = allocate(graph, machine).stages
    assert (stages["collect"].gpus, stages["learn"].gpus) == (expected.gpus, 0.75 if expected.gpus else min(gpus, 1))
