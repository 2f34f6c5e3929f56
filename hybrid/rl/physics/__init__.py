"""Many simulations of one MJCF model, behind an interface that both physics engines meet."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

from hybrid.rl.arrays import Array

if TYPE_CHECKING:
    import mujoco

Backend = Literal["mujoco", "motrix"]


class Physics(Protocol):
    """Arrays have one row per simulation and follow MuJoCo's conventions. `ids` are sorted and unique."""

    model: mujoco.MjModel
    fields: dict[str, Array]
    """The derived `MjData` fields that were asked for, such as `xpos`. The next step may overwrite them."""

    @property
    def qpos(self) -> Array: ...

    @property
    def qvel(self) -> Array: ...

    def step(self, ctrl: Array, substeps: int) -> None:
        """Hold `ctrl` for `substeps` physics steps."""

    def reset(self, ids: Array, qpos: Array, qvel: Array) -> None:
        """Start the simulations afresh from the given state."""

    def push(self, ids: Array, velocity: Array) -> None:
        """Add `velocity`, [len(ids), k], to the first k degrees of freedom."""

    def vary(
        self,
        ids: Array,
        friction: Array | None = None,
        mass: Array | None = None,
        gains: Array | None = None,
        armature: Array | None = None,
        centre_of_mass: Array | None = None,
    ) -> None:
        """Give each simulation a sliding friction; factors on its masses, servo gains and armatures; and an offset,
        [len(ids), xyz] in metres, to its first moving body's centre of mass. What is None stays as it is."""

    def diverged(self) -> Array:
        """Which simulations have blown up since their last reset."""


def open_physics(backend: Backend, spec: mujoco.MjSpec, count: int, fields: tuple[str, ...] = ()) -> Physics:
    if backend == "motrix":
        from hybrid.rl.physics.motrix import MotrixPhysics

        return MotrixPhysics(spec, count, fields)
    from hybrid.rl.physics.mujoco_batch import MujocoPhysics

    return MujocoPhysics(spec, count, fields)
