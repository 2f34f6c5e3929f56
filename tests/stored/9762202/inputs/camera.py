import gymnasium
import numpy as np


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(16, 16), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), False, False, {}


gymnasium.register("Camera-v0", Camera, max_episode_steps=5)
