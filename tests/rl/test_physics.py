"""Both backends, against mechanics worked out by hand and against each other."""

import mujoco
import numpy as np
import pytest

from hybrid.errors import UsageError
from hybrid.rl.physics import open_physics
from hybrid.rl.tasks import classic, robots
from hybrid.rl.tasks.task import TaskSetup
from tests.rl.conftest import make

# A 2 kg box on the floor, and a 1 kg weight that hangs from a servo.
RIG = """
<mujoco>
  <option timestep="0.002"/>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body pos="0 0 0.05"><freejoint/><geom type="box" size="0.3 0.3 0.05" mass="2"/><site pos="0.1 0 0"/></body>
    <body pos="5 0 5"><joint name="lift" type="slide" axis="0 0 1"/><geom size="0.1" mass="1"/></body>
  </worldbody>
  <actuator><position joint="lift" kp="100" kv="20"/></actuator>
</mujoco>
"""
ALL = np.arange(3)


@pytest.fixture(params=["mujoco", "motrix"])
def sim(request):
    if request.param == "motrix":
        pytest.importorskip("motrixsim")
    sim = open_physics(request.param, mujoco.MjSpec.from_string(RIG), 3, ("site_xpos",))
    sim.reset(ALL, np.tile(sim.model.qpos0, (3, 1)), np.zeros((3, 7)))
    return sim


def test_friction_mass_and_gains_vary_by_simulation(sim):
    friction, mass, gains = np.array([0.2, 0.4, 0.2]), np.array([1.0, 2.0, 1.0]), np.array([1.0, 1.0, 2.0])
    sim.vary(ALL, friction, mass, gains)
    sim.push(ALL, np.full((3, 1), 2.0))
    sim.step(np.zeros((3, 1)), 1000)
    assert sim.qpos[:, 0] == pytest.approx(2.0**2 / (2 * friction * 9.81), rel=0.05)
    assert sim.qpos[:, 7] == pytest.approx(-9.81 * mass / (100 * gains), rel=0.01)


def test_state_follows_mujocos_conventions_and_a_reset_touches_no_other_simulation(sim):
    # Turned a quarter about z, so that the box's own x axis is the world's y. It spins about that axis.
    qpos = np.array([[0, 0, 9, np.sqrt(0.5), 0, 0, np.sqrt(0.5), 0]])
    sim.reset(np.array([1]), qpos, np.array([[1.0, 0, 0, np.pi, 0, 0, 0]]))
    assert sim.fields["site_xpos"][:, 0] == pytest.approx(
        np.array([[0.1, 0, 0.05], [0, 0.1, 9], [0.1, 0, 0.05]]), abs=1e-6
    )
    sim.step(np.zeros((3, 1)), 250)
    assert sim.qpos[1, :7] == pytest.approx([0.5, 0, 9 - 9.81 / 8, 0.5, 0.5, 0.5, 0.5], abs=0.01)


def test_blow_up_is_reported_until_the_next_reset(sim):
    sim.push(np.array([2]), np.array([[1e12]]))
    sim.step(np.zeros((3, 1)), 2)
    assert sim.diverged().tolist() == [False, False, True]
    sim.reset(np.array([2]), sim.model.qpos0[None], np.zeros((1, 7)))
    sim.step(np.zeros((3, 1)), 2)
    assert not sim.diverged().any()


@pytest.mark.parametrize("kind", [classic.InvertedPendulum, classic.HalfCheetah, classic.Hopper, robots.QuadrupedWalk])
def test_motrix_stays_near_mujoco_for_a_few_steps(kind):
    pytest.importorskip("motrixsim")
    moved = []
    for backend in ("mujoco", "motrix"):
        task = kind(TaskSetup(4, np.random.default_rng(0), backend))
        task.reset(np.arange(4))
        start, action = task.sim.qpos.copy(), task.rng.uniform(-0.4, 0.4, (4, task.actions.size))
        for _ in range(3):
            task.step(action)
        moved.append(task.sim.qpos - start)
    assert np.linalg.norm(moved[0] - moved[1]) < 0.35 * np.linalg.norm(moved[0])


def test_motrix_refuses_a_task_that_reads_what_it_lacks():
    pytest.importorskip("motrixsim")
    with pytest.raises(UsageError, match=r"cfrc_ext.*--backend mujoco"):
        classic.Ant(TaskSetup(1, np.random.default_rng(0), "motrix"))
    with pytest.raises(UsageError, match="heightfield; use --backend mujoco"):
        make(backend="motrix", given={"terrain.kinds": "slopes"})
