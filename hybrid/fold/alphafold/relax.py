"""Restrained energy minimisation with Amber99SB (Jumper et al. 2021, supplement 1.8.6), in one round."""

import io
from dataclasses import replace

import numpy as np
import openmm
from openmm import app, unit

from hybrid.errors import HybridError
from hybrid.fold.structure import Structure

# AlphaFold's: 10 kcal/mol/Å² on every heavy atom, in OpenMM's kJ/mol/nm²; and its tolerance, in kJ/mol/nm.
STIFFNESS = 4184.0
TOLERANCE = 10.0
MAX_ITERATIONS = 2000
# With no cutoff, time would grow with the square of the length.
CUTOFF_NM = 1.0


def relax(structure: Structure, threads: int = 1) -> Structure:
    """The same heavy atoms, and each chain's OXT, at the nearest minimum. Raises HybridError if there is none."""
    if any("X" in chain for chain in structure.chains):
        raise HybridError("the force field has no unknown residue")
    structure = _with_terminal_oxygens(structure)
    try:
        topology, positions = _minimise(app.PDBFile(io.StringIO(structure.pdb())), threads)
    except (openmm.OpenMMException, ValueError) as error:
        raise HybridError(f"OpenMM: {str(error).splitlines()[0][:200]}") from error
    if not np.isfinite(positions).all():
        raise HybridError("the energy did not converge")
    coordinates = structure.coordinates.copy()
    for atom in topology.atoms():
        if atom.element != app.element.hydrogen:
            coordinates[atom.residue.index, structure.atom_names.index(atom.name)] = positions[atom.index]
    return replace(structure, coordinates=coordinates, remarks=(*structure.remarks, "RELAXED WITH OPENMM."))


def _with_terminal_oxygens(structure: Structure) -> Structure:
    """OXT is O turned half way round the bond from CA to C."""
    coordinates = structure.coordinates.copy()
    ca, c, o, oxt = map(structure.atom_names.index, ("CA", "C", "O", "OXT"))
    for end in np.cumsum([len(chain) for chain in structure.chains]):
        atoms = coordinates[end - 1]
        axis, bond = atoms[c] - atoms[ca], atoms[o] - atoms[c]
        atoms[oxt] = atoms[c] + 2 * axis * (axis @ bond) / (axis @ axis) - bond
    return replace(structure, coordinates=coordinates)


def _minimise(pdb: app.PDBFile, threads: int) -> tuple[app.Topology, np.ndarray]:
    """The topology with hydrogens, and its positions in Å."""
    platform = openmm.Platform.getPlatformByName("CPU")
    platform.setPropertyDefaultValue("Threads", str(threads))
    model = app.Modeller(pdb.topology, pdb.positions)
    model.addHydrogens(platform=platform)
    system = app.ForceField("amber99sb.xml").createSystem(
        model.topology, nonbondedMethod=app.CutoffNonPeriodic, nonbondedCutoff=CUTOFF_NM
    )
    restraint = openmm.CustomExternalForce(f"{STIFFNESS / 2} * ((x - x0)^2 + (y - y0)^2 + (z - z0)^2)")
    for name in ("x0", "y0", "z0"):
        restraint.addPerParticleParameter(name)
    for atom, position in zip(model.topology.atoms(), model.positions.value_in_unit(unit.nanometer), strict=True):
        if atom.element != app.element.hydrogen:
            restraint.addParticle(atom.index, position)
    system.addForce(restraint)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(model.positions)
    openmm.LocalEnergyMinimizer.minimize(context, TOLERANCE, MAX_ITERATIONS)
    return model.topology, context.getState(positions=True).getPositions(asNumpy=True).value_in_unit(unit.angstrom)
