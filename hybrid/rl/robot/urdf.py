"""URDF, which says nothing of a floating base or of actuators, and often has inertias that no solid could have."""

from pathlib import Path

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.physics.linked import find_mesh
from hybrid.rl.physics.mjcf import compile_model, read_model
from hybrid.textio import read_blocks

_MESHES = (".stl", ".obj", ".msh")


def read_robot(path: Path) -> tuple[mujoco.MjSpec, bool]:
    """The model, and whether the file is URDF."""
    if path.suffix.lower() == ".xacro":
        raise UsageError(f"{path}: expand it first, with: xacro {path.name} > robot.urdf")
    if not path.is_file() or "<robot" not in (start := next(read_blocks(path), "")) or "<mujoco model" in start:
        return read_model(path), False
    try:
        spec = mujoco.MjSpec.from_string("".join(read_blocks(path)))
    except ValueError as error:
        raise UsageError(f"{path}: not a model that MuJoCo can read: {' '.join(str(error).split())}") from error
    for mesh in spec.meshes:
        if not mesh.file.lower().endswith(_MESHES):
            raise UsageError(f"{path}: MuJoCo cannot read the collision mesh {mesh.file}; convert it to STL or OBJ")
        if not (found := find_mesh(path, mesh.file) or find_mesh(path, f"{spec.meshdir}/{Path(mesh.file).name}")):
            raise UsageError(f"{path}: the mesh {mesh.file} is in no folder beside or above this file")
        # Its link has an inertia of its own, so a mesh need not enclose a volume.
        mesh.file, mesh.inertia = str(found), mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    spec.strippath, spec.meshdir = False, ""
    for body in spec.bodies:
        xx, yy, zz, xy, xz, yz = body.fullinertia
        if np.isfinite(xx) and np.linalg.eigvalsh([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]).min() < 1e-12:
            body.fullinertia = [*np.maximum([xx, yy, zz], 1e-9), 0, 0, 0]
    spec.compiler.balanceinertia, spec.compiler.boundmass, spec.compiler.boundinertia = True, 1e-6, 1e-9
    if not any(joint.type == mujoco.mjtJoint.mjJNT_FREE for joint in spec.joints):
        spec.worldbody.first_body().add_freejoint()
    # Compiling fuses the links that are fixed to each other.
    compile_model(spec)
    return mujoco.MjSpec.from_string(spec.to_xml()), True
