"""A task of your own: a two-link arm must put its tip on a target.

hybrid run rl examples/reacher.py:Reach --steps 200000 --out runs/reach
hybrid eval runs/reach --task examples/reacher.py:Reach --video reach.mp4
"""

import mujoco
import numpy as np

from hybrid.rl import MujocoTask

ARM = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.02"/>
    <geom type="capsule" size="0.015" fromto="0 0 0 0.2 0 0" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <body>
      <joint name="shoulder"/><geom/>
      <body pos="0.2 0 0"><joint name="elbow"/><geom/><site name="tip" pos="0.2 0 0"/></body>
    </body>
  </worldbody>
  <actuator><motor name="shoulder" joint="shoulder"/><motor name="elbow" joint="elbow"/></actuator>
</mujoco>
"""


class Reach(MujocoTask):
    """Every array has one row per environment."""

    episode_steps = 50
    substeps = 2
    fields = ("site_xpos",)

    def __init__(self, setup):
        super().__init__(setup)
        self.target = np.zeros((self.count, 2))

    def model(self):
        return mujoco.MjSpec.from_string(ARM)

    def reset(self, ids):
        angles = self.rng.uniform([-1.0, 0.5], [0.0, 1.5], (len(ids), 2))
        self.sim.reset(ids, qpos=angles, qvel=np.zeros((len(ids), 2)))
        self.target[ids] = self.rng.uniform([0.15, -0.2], [0.3, 0.2], (len(ids), 2))

    def step(self, action):
        self.sim.step(action, self.substeps)
        reward = -self.distance() - 0.01 * np.square(action).sum(axis=1)
        return reward, np.zeros(self.count, bool)  # Nothing but the time limit ends an episode.

    def observe(self):
        return np.hstack([self.sim.qpos, self.sim.qvel, self.offset()])

    def measures(self):
        return {"distance": self.distance()}

    def offset(self):
        return self.target - self.sim.fields["site_xpos"][:, 0, ::2]

    def distance(self):
        return np.linalg.norm(self.offset(), axis=1)
