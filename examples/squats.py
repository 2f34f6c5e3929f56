"""Write a clip for g1-track: G1 squats twice while it raises and lowers its arms.

python examples/squats.py scene_mjx.xml squats.csv
hybrid run rl g1-track --motion squats.csv
"""

import sys

import mujoco
import numpy as np

FPS = 30


def frames(scene, seconds=8):
    """In LAFAN's form: the pelvis's x, y and z, its quaternion with w last, and the joints' angles."""
    model = mujoco.MjModel.from_xml_path(str(scene))
    data, start = mujoco.MjData(model), None
    for time in np.arange(seconds * FPS + 1) / FPS:
        squat, wave = (1 - np.cos(np.pi * time / np.array([2, 4 / 3]))) / 2
        lean = 0.35 * squat
        data.qpos = model.key("knees_bent").qpos
        data.qpos[3:7] = np.cos(lean / 2), 0, np.sin(lean / 2), 0
        for side, outward in (("left", 1), ("right", -1)):
            changes = {"hip_pitch": -0.8 * squat - lean, "knee": 1.15 * squat, "ankle_pitch": -0.35 * squat}
            changes |= {"shoulder_pitch": -1.5 * squat, "shoulder_roll": 0.9 * outward * wave, "elbow": -0.8 * wave}
            for joint, change in changes.items():
                data.joint(f"{side}_{joint}_joint").qpos += change
        mujoco.mj_kinematics(model, data)
        # The feet stay where they began.
        foot = data.site("left_foot").xpos.copy()
        start = foot if start is None else start
        yield [*(data.qpos[:3] + start - foot), *data.qpos[[4, 5, 6, 3]], *data.qpos[7:]]


if __name__ == "__main__":
    np.savetxt(sys.argv[2], list(frames(sys.argv[1])), "%.6f", ",")
