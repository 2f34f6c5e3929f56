"""The learners on a stand-in for a GPU. Each check is also shown a planted fault."""

import dataclasses

import numpy as np
import pytest
import torch

from hybrid.rl import ActionSpace, DiscreteActions, RLConfig
from hybrid.rl.encoder import OnnxRuntime
from hybrid.rl.learning import graphs, inference, tuning
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.learning.learner import Mode
from hybrid.rl.learning.on_policy import OnPolicy
from hybrid.rl.learning.sac import SAC
from hybrid.rl.learning.tuning import Rehearsal, Tuner, made_up_rollout
from hybrid.rl.settings import PPOSettings, SACSettings
from hybrid.rl.tasks.spaces import Image
from hybrid.rl.tasks.task import Shapes
from tests.gpu.second_device import DEVICE, SecondDevice

pytestmark = pytest.mark.long

SHAPES = Shapes(5, 7, ActionSpace.between([-1, -1], [1, 1]))
ON_POLICY = PPOSettings(envs=7, horizon=9, hidden=(8,), activation="elu", epochs=2, minibatches=2)
OFF_POLICY = SACSettings(
    envs=7, horizon=4, hidden=(8,), critic_hidden=(8,), atoms=11, batch=16, warmup=1, replay_size=90, anneal_steps=99
)
SETTINGS = {
    "ppo": ON_POLICY,
    "appo": dataclasses.replace(ON_POLICY, replay=3),
    "fastsac": OFF_POLICY,
    "flashsac": OFF_POLICY,
}
PIXELS = Shapes(
    3, 5, DiscreteActions([3, 2]), (), (Image("a", (4, 16, 16), "uint8"), Image("b", (17, 18, 3), "float32")), True
)
every_algorithm = pytest.mark.parametrize("algo", ALGORITHMS)


@pytest.fixture
def device(monkeypatch, tmp_path):
    generator, stand_in = torch.Generator, SecondDevice()
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    monkeypatch.setattr("hybrid.rl.learning.learner.torch", Without(torch, Generator=lambda device: generator()))
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", stand_in.capture)
    with stand_in:
        yield stand_in


class Without:
    """A module with some of its names replaced."""

    def __init__(self, module, **names):
        vars(self).update(vars(module), **names)


def make(algo, device="cpu", shapes=SHAPES, **mode):
    settings = dataclasses.replace(SETTINGS[algo], channels=(2, 3, 4)) if shapes.images else SETTINGS[algo]
    learner = ALGORITHMS[algo](shapes, settings, 0, device)
    learner.use(Mode(**mode))
    return learner


def rounds(learner, count=5, first=0):
    """For APPO, collectors of 3 and 4 environments, in every combination."""
    for number in range(first, first + count):
        rng = np.random.default_rng(number)
        sizes = [(3, 4), (4, 4), (3, 3)][number % 3 if isinstance(learner, ALGORITHMS["appo"]) else 0]
        shares = (dataclasses.replace(learner.settings, envs=envs) for envs in sizes)
        yield [made_up_rollout(learner.shapes, share, learner.policy(), rng) for share in shares]


def waits_inside_updates(device, learner):
    found = []
    for rollouts in rounds(learner):
        device.waits.clear()
        learner.launch(rollouts)
        found += device.waits
        device.waits.clear()
        assert learner.figures()["skipped_steps"] == 0
        assert len(device.waits) == 1
    return found


def trained(learner, count=5, first=0):
    return [learner.update(rollouts) for rollouts in rounds(learner, count, first)], learner.state()


@every_algorithm
def test_an_update_never_waits_for_the_device(algo, device):
    assert waits_inside_updates(device, make(algo, DEVICE)) == []


@pytest.mark.parametrize(
    "fault", [lambda tensor: bool(tensor.sum() > 0), lambda tensor: tensor[tensor > 0], lambda tensor: tensor.cpu()]
)
def test_a_planted_wait_is_caught(device, monkeypatch, fault):
    loss = OnPolicy.loss
    monkeypatch.setattr(OnPolicy, "loss", lambda self, batch: (fault(batch.advantage), loss(self, batch))[1])
    assert len(waits_inside_updates(device, make("ppo", DEVICE))) == 5 * 4


def test_a_planted_tensor_on_the_host_is_caught(device):
    learner = make("fastsac", DEVICE)
    learner.atoms = learner.atoms.cpu()
    with pytest.raises(AssertionError, match="mixes devices"):
        trained(learner)


@every_algorithm
def test_one_graph_replays_every_update_exactly_and_goes_on_after_a_restore(algo, device):
    plain, replayed = make(algo), make(algo, DEVICE, graph=True)
    np.testing.assert_equal(trained(replayed), (expected := trained(plain)))
    # A checkpoint leaves out APPO's last three rounds, so the updates that the restore undoes repeat those rounds.
    twin = make(algo)
    trained(twin, count=2)
    for rollouts in rounds(twin, count=3, first=2):
        twin.update(rollouts)
        replayed.update(rollouts)
    replayed.restore(expected[1])
    np.testing.assert_equal(trained(replayed, count=2, first=5), trained(plain, count=2, first=5))
    rollouts, device.launches = next(rounds(replayed)), 0
    replayed.launch(rollouts)
    assert (device.captures, device.launches < 70) == (1, True), device.launches


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_an_update_on_images_and_masks_never_waits_and_replays_as_one_graph(algo, device):
    assert waits_inside_updates(device, make(algo, DEVICE, PIXELS)) == []
    replayed, plain = (
        trained(learner)[1] for learner in (make(algo, DEVICE, PIXELS, graph=True), make(algo, "cpu", PIXELS))
    )
    assert device.captures == 1
    np.testing.assert_equal(replayed, plain)


def test_images_are_uploaded_as_bytes_and_each_frame_once(device):
    learner = make("ppo", DEVICE, PIXELS)
    rollouts = next(rounds(learner))
    device.uploaded.clear()
    learner.launch(rollouts)
    assert device.uploaded[torch.uint8] == sum(
        each.frames[0].planes.size + each.frames[0].final.size for each in rollouts
    )


def test_a_collector_queues_both_groups_before_it_waits_for_either(device, monkeypatch):
    class Event:
        def __init__(self, device):
            pass

        def record(self):
            self.place = device.launches

        def synchronize(self):
            device.waits.append(self.place)

    monkeypatch.setattr(inference, "torch", Without(torch, Event=Event))
    encoder, rng = make("ppo", "cpu", PIXELS).policy().encoder, np.random.default_rng(0)
    runtime, obs = inference.TorchRuntime(encoder, DEVICE), rng.random((2, 3), np.float32)
    groups = [
        {each.name: rng.integers(256, size=(2, *each.shape)).astype(each.dtype) for each in PIXELS.images} for _ in "ab"
    ]
    first = runtime.launch(obs, groups[0])
    end_of_first, second = device.launches, runtime.launch(obs, groups[1])
    assert device.waits == []
    features = [first(), second()]
    assert device.waits == [end_of_first, device.launches]
    np.testing.assert_allclose(features, [OnnxRuntime(encoder).launch(obs, images)() for images in groups], 1e-4, 1e-3)


def freeze_the_rate(monkeypatch):
    """A number that is read in Python is captured with the graph, and never changes again."""
    train = SAC._train
    monkeypatch.setattr(
        SAC, "_train", lambda self, *rest: (self.learning_rate.fill_(self._scheduled_rate()), train(self, *rest))
    )


def test_a_planted_python_number_in_the_graph_is_caught(device, monkeypatch):
    freeze_the_rate(monkeypatch)
    with pytest.raises(AssertionError, match="not equal"):
        np.testing.assert_equal(trained(make("fastsac", DEVICE, graph=True)), trained(make("fastsac")))


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that torch.compile traces. Making machine code of them as well would take minutes."""
    traced, compile_ = [], torch.compile
    torch.compiler.reset()

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda loss, **options: compile_(loss, backend=backend, fullgraph=True, **options)
    )
    return traced


@every_algorithm
def test_each_loss_is_compiled_once_for_the_rehearsal_and_the_whole_run(algo, compiles):
    Tuner(RLConfig(task="any", algo=algo), SHAPES, SETTINGS[algo], "cpu").rehearse(Mode(compiled=True, tf32=True))
    trained(make(algo, compiled=True, tf32=True), count=6)
    assert len(compiles) == (2 if "sac" in algo else 1)


def test_the_loss_on_images_is_compiled_once(compiles):
    trained(make("appo", "cpu", PIXELS, compiled=True), count=4)
    assert len(compiles) == 1


def test_a_planted_change_of_shape_is_caught(compiles):
    learner = make("ppo", compiled=True)
    trained(learner, count=1)
    learner._rounds, learner._order = learner._rounds[:, :, :6], learner._order[:, :54]
    learner._frames = learner._frames[:, :, :6]
    trained(learner, count=1)
    assert len(compiles) == 2


def choose(algo="fastsac", **options):
    warnings = []
    config = RLConfig(task="any", algo=algo, **{"compile": "off", "precision": "float32"} | options)
    return Tuner(config, SHAPES, SETTINGS[algo], DEVICE).choose(warnings.append), warnings


@every_algorithm
def test_the_graph_is_checked_once_and_then_trusted(algo, device):
    assert [choose(algo), choose(algo)] == [(Mode(graph=True), [])] * 2
    assert device.captures == 1
    assert choose(algo, kernels="plain") == (Mode(), [])


@pytest.mark.parametrize("algo", ["ppo", "flashsac"])
def test_a_graph_that_disagrees_is_dropped_with_one_line_unless_it_is_asked_for(algo, device, monkeypatch):
    def replays_once(work):
        replays = [device.capture(work)]
        return lambda: replays and replays.pop()()

    monkeypatch.setattr(graphs, "capture", replays_once)
    mode, (warning,) = choose(algo)
    assert (mode, "\n" in warning) == (Mode(), False)
    assert "so the plain one is used: it differs from the plain path by" in warning
    assert choose(algo, kernels="tuned") == (Mode(graph=True), [])


def test_an_option_that_fails_is_named_in_every_run(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    complaint = "training goes on without torch.compile: ZeroDivisionError: division by zero"
    assert [choose(compile="auto"), choose(compile="auto")] == [(Mode(graph=True), [complaint])] * 2


def test_the_callers_own_choice_of_tf32_is_left_as_it_was(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda before=matmul.fp32_precision: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    trained(make("ppo"), count=1)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(("eager", "compiled", "expected"), [(0.5, 1.0, False), (1.0, 0.5, True)])
def test_precision_is_timed_after_compiling(device, monkeypatch, eager, compiled, expected):
    def rehearse(self, mode):
        gain = (compiled if mode.compiled else eager) if mode.bfloat16 else 1
        return Rehearsal(np.ones(1), 0, gain * (0.3 if mode.compiled else 1))

    monkeypatch.setattr(Tuner, "rehearse", rehearse)
    assert choose(compile="auto", precision="auto") == (Mode(graph=True, compiled=True, bfloat16=expected), [])


@every_algorithm
def test_bfloat16_is_within_the_tolerance_of_the_check(algo):
    config = RLConfig(task="quadruped-walk", algo=algo, envs=16, hidden=(64,))
    tuner = Tuner(config, SHAPES, config.settings("cpu"), "cpu")
    ours, theirs = (tuner.rehearse(Mode(bfloat16=on), repeats=1).gradients for on in (True, False))
    assert 0 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < tuning.TOLERANCE / 2
