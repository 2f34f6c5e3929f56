"""Filming an episode without a display."""

import contextlib
import ctypes.util
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.files import write_atomically
from hybrid.rl.arrays import Array
from hybrid.rl.exported import ExportedPolicy
from hybrid.rl.physics.mjcf import compile_model
from hybrid.rl.tasks.adapter import GymnasiumTask
from hybrid.rl.tasks.catalogue import TaskSource
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.spaces import Image
from hybrid.rl.tasks.task import Marker, MujocoTask, Task

_WIDTH, _HEIGHT, _FRAME_RATE = 640, 368, 25
_INSTALL = "install EGL (apt install libegl1 libgl1-mesa-dri) or OSMesa (apt install libosmesa6, and MUJOCO_GL=osmesa)"


def film(source: TaskSource, policy: ExportedPolicy, seed: int, path: Path) -> None:
    require_extra("rl", "imageio", "imageio_ffmpeg")
    import imageio.v2 as imageio

    if path.is_dir():
        raise UsageError(f"--video {path}: this is a folder; name a file")
    task = source.open(1, np.random.default_rng(seed))
    dt = task.dt or 1 / _FRAME_RATE
    stride = max(1, round(1 / (_FRAME_RATE * dt)))
    if isinstance(task, MujocoTask):
        poses = [(task.sim.qpos[0].copy(), task.markers()) for _ in _episode(Environments(task), policy, stride)]
        frames = _render(task.model(), poses)
    elif isinstance(task, GymnasiumTask) and "rgb_array" in task.envs[0].metadata.get("render_modes", ()):
        frames = _gymnasium_frames(task, policy, stride)
    elif task.images():
        screen = task.film() if hasattr(task, "film") else partial(_first_image, task)
        frames = (screen() for _ in _episode(Environments(task), policy, stride))
    else:
        raise UsageError(f"--video: {source.name} cannot draw itself, is not a MujocoTask and has no images")
    # ffmpeg treats some file names specially, so it writes to a name of ours and the result is copied.
    with tempfile.TemporaryDirectory() as scratch:
        movie = Path(scratch, "episode.mp4")
        with imageio.get_writer(movie, fps=1 / (stride * dt), macro_block_size=2) as writer:
            for frame in frames:
                writer.append_data(frame)
        write_atomically(path, movie.read_bytes())


def _episode(envs: Environments, policy: ExportedPolicy, stride: int) -> Iterator[None]:
    """Play one episode, pausing at every `stride`-th state."""
    for count in range(envs.task.episode_steps):
        if count % stride == 0:
            yield
        if len(envs.step(policy(envs.inputs())).final_obs):
            return


def _first_image(task: Task) -> Array:
    """Its newest frame, in colour if that has three channels. A float runs from black at 0 to white at 1."""
    name, batch = next(iter(task.images().items()))
    image = Image(name, batch.shape[1:], batch.dtype.name)
    planes = image.as_planes(batch)[0, -3 if 3 in (image.planes, image.frame_planes) else -1 :]
    pixels = planes if image.dtype == "uint8" else (255 * planes.clip(0, 1)).astype(np.uint8)
    return np.broadcast_to(pixels, (3, *image.sides)).transpose(1, 2, 0).copy()


def _gymnasium_frames(task: GymnasiumTask, policy: ExportedPolicy, stride: int) -> Iterator[Array]:
    from gymnasium.error import DependencyNotInstalled

    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", _graphics_library())
    try:
        task.envs[0] = env = task.make(render_mode="rgb_array")
        with contextlib.closing(env):
            for _ in _episode(Environments(task), policy, stride):
                yield np.asarray(env.render())
    except DependencyNotInstalled as error:
        raise UsageError(f"--video: {error}") from error


def _graphics_library() -> str:
    if os.environ.get("MUJOCO_GL") in ("egl", "osmesa", "glfw", "cgl"):
        return os.environ["MUJOCO_GL"]
    if sys.platform == "darwin":
        return "cgl"
    return "osmesa" if not ctypes.util.find_library("EGL") and ctypes.util.find_library("OSMesa") else "egl"


def _render(spec: mujoco.MjSpec, poses: list[tuple[Array, list[Marker]]]) -> Iterator[Array]:
    # `mujoco.Renderer` chooses its library when MuJoCo is imported, and by default chooses one that needs a display.
    library = _graphics_library()
    try:
        gl = importlib.import_module(f"mujoco.{library}").GLContext(_WIDTH, _HEIGHT)
        gl.make_current()
    except (ImportError, AttributeError, RuntimeError, OSError) as error:
        raise UsageError(f"--video: cannot draw with {library}; {_INSTALL}") from error
    model = compile_model(_staged(spec))
    data, options, camera = mujoco.MjData(model), mujoco.MjvOption(), mujoco.MjvCamera()
    if model.nmesh == 0:
        # Such a robot is made of its collision shapes, which are hidden by default.
        options.geomgroup[3] = 1
    camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, min(1, model.nbody - 1)
    data.qpos = poses[0][0]
    mujoco.mj_forward(model, data)
    moving = model.geom_bodyid > 0
    reach = np.linalg.norm(data.geom_xpos - data.subtree_com[camera.trackbodyid], axis=1) + model.geom_rbound
    camera.distance, camera.azimuth, camera.elevation = 4 * reach[moving].max(initial=0.1), 110, -15
    scene, context = mujoco.MjvScene(model, 10_000), mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    # Software rendering spends most of its time on these.
    scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = 0
    viewport, pixels = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    try:
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        for pose, markers in poses:
            data.qpos = pose
            mujoco.mj_forward(model, data)
            mujoco.mjv_updateScene(model, data, options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)
            for marker in markers:
                _draw(scene, marker)
            mujoco.mjr_render(viewport, scene, context)
            mujoco.mjr_readPixels(pixels, None, viewport, context)
            yield pixels[::-1].copy()
    finally:
        context.free()
        gl.free()


def _draw(scene: mujoco.MjvScene, marker: Marker) -> None:
    geom, kinds, rgba = scene.geoms[scene.ngeom], mujoco.mjtGeom, np.array(marker.rgba, np.float32)
    mujoco.mjv_initGeom(geom, kinds.mjGEOM_SPHERE, np.full(3, marker.radius), marker.start, np.eye(3).ravel(), rgba)
    if marker.end is not None and (marker.end != marker.start).any():
        # MuJoCo draws an arrow at half the length that it is given.
        mujoco.mjv_connector(geom, kinds.mjGEOM_ARROW, marker.radius / 2, marker.start, 2 * marker.end - marker.start)
    geom.label = marker.label
    scene.ngeom += 1


def _staged(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """The model with light, and with a chequered floor: on a plain one, a tracking camera shows no motion."""
    spec.visual.global_.offwidth, spec.visual.global_.offheight = _WIDTH, _HEIGHT
    spec.visual.quality.offsamples = spec.visual.quality.shadowsize = 0
    spec.visual.headlight.ambient = (0.4, 0.4, 0.4)
    spec.add_texture(
        name="hybrid_floor",
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=(0.2, 0.3, 0.4),
        rgb2=(0.1, 0.2, 0.3),
        width=64,
        height=64,
    )
    material = spec.add_material(name="hybrid_floor", texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "hybrid_floor"
    for geom in spec.worldbody.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            # A fast runner leaves the drawn part of a finite plane, though the physics goes on for ever.
            geom.material, geom.size = "hybrid_floor", (0, 0, 0.5)
        elif geom.type == mujoco.mjtGeom.mjGEOM_HFIELD:
            geom.material = geom.material or "hybrid_floor"
    return spec
