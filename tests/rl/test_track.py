from pathlib import Path

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hybrid.errors import UsageError
from hybrid.pipelines import load
from hybrid.rl.tasks.clips import read_clip
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.track import G1Track
from tests.rl.conftest import make


@pytest.fixture
def scene(data):
    return data / "robots/unitree_g1/scene.xml"


@pytest.fixture
def frames(scene):
    """Squats, by a robot that turns as it does them."""
    table = np.array(list(load(f"{Path(__file__).parents[2]}/examples/squats.py:frames")(scene, seconds=2)))
    table[:, 3:7] = (
        Rotation.from_euler("z", np.linspace(0, 4, len(table))[:, None]) * Rotation.from_quat(table[:, 3:7])
    ).as_quat(True)
    return table


def write(path, frames, model):
    names, turns = [model.joint(index).name for index in range(1, model.njnt)], Rotation.from_quat(frames[:, 3:7])
    if path.stem == "bones":
        roots = [f"root_{change}{axis}" for change in ("translate", "rotate") for axis in "XYZ"]
        titles = ",".join(["Frame", *roots, *(f"{name}_dof" for name in names[::-1])])
        columns = [
            range(len(frames)),
            frames[:, :3] * 100,
            turns.as_euler("xyz", degrees=True),
            np.degrees(frames[:, :6:-1]),
        ]
        np.savetxt(path, np.column_stack(columns), "%.6f", ",", header=titles, comments="")
    elif path.suffix == ".npz":
        bodies = np.zeros((len(frames), 3, 7))
        bodies[:, int(path.stem == "world")] = np.hstack([frames[:, :3], turns.as_quat(scalar_first=True)])
        np.savez(path, fps=[30], joint_pos=frames[:, 7:], body_pos_w=bodies[..., :3], body_quat_w=bodies[..., 3:])
    else:
        np.savetxt(path, frames, "%.6f", ",")
        if path.stem == "european":
            path.write_text(path.read_text().replace(",", ";").replace(".", ","), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("name", ["lafan.csv", "european.csv", "bones.csv", "world.npz", "bare.npz"])
def test_every_form_of_a_clip_gives_the_same_motion(tmp_path, scene, frames, name):
    model = mujoco.MjModel.from_xml_path(str(scene))
    qpos, qvel = read_clip(write(tmp_path / name, frames, model)).sampled(model, 30, 0.02)
    np.testing.assert_allclose(np.delete(qpos[::5], range(3, 7), 1), np.delete(frames[::3], range(3, 7), 1), atol=1e-5)
    turns = Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
    assert (turns[::5].inv() * Rotation.from_quat(frames[::3, 3:7])).magnitude().max() < 1e-5
    np.testing.assert_allclose(turns.apply(qvel[:, 3:6])[:, 2], 2, atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[:, :-1], "it has 28 joints, and the robot has 29"),
        (lambda table: np.hstack([table[:, :7], np.degrees(table[:, 7:])]), "frame .*must be in radians"),
        (lambda table: np.hstack([table[:, :3] * 100, table[:, 3:]]), "frame 1: the base is not between"),
        (lambda table: np.column_stack([range(len(table)), table]), "quaternion is not of length 1"),
        (lambda table: table[:1], "from 2 to 200,000 frames"),
        (lambda table: np.vstack([table[:4], table[4:] * np.nan]), "frame 5: a number is not finite"),
    ],
)
def test_a_wrong_clip_is_refused_with_the_cause(tmp_path, scene, frames, change, message):
    np.savetxt(path := tmp_path / "clip.csv", change(frames), delimiter=",")
    with pytest.raises(UsageError, match=f"clip.csv.*{message}"):
        read_clip(path).sampled(mujoco.MjModel.from_xml_path(str(scene)), 30, 0.02)


def test_a_bad_number_in_the_first_frame_does_not_make_it_a_row_of_titles(tmp_path):
    (tmp_path / "clip.csv").write_text("n/a,0,1,0,0,0,1,0.5\n" + "0,0,1,0,0,0,1,0.5\n" * 3)
    with pytest.raises(UsageError, match=r"clip\.csv, line 1: .*n/a"):
        read_clip(tmp_path / "clip.csv")


def test_following_the_clip_lasts_to_its_end_and_standing_still_does_not(tmp_path, scene, frames):
    np.savetxt(tmp_path / "clip.csv", frames, delimiter=",")
    task = make(G1Track, count=2, robot=scene, motion=read_clip(tmp_path / "clip.csv"))
    envs = Environments(task)
    for step in range(100):
        # Both are carried: the first along the clip, and the second in its first pose.
        task.sim.qpos[:], task.sim.qvel[:] = task.clip_qpos[[step, 0]], task.clip_qvel[[step, 0]]
        envs.step(np.zeros((2, 29)))
    episodes = envs.take_episodes()
    assert episodes["survival"].tolist() == (episodes["env"] == 0).tolist()
    assert episodes["body_error"][episodes["env"] == 0] < 0.02
    assert 1 in episodes["env"]
