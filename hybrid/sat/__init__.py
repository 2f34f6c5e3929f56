"""A SAT solver that races Kissat against a clause-sharing parallel search, local search and gradient search."""

from hybrid.sat.answer import Result
from hybrid.sat.config import SatConfig
from hybrid.sat.incremental import Solver
from hybrid.sat.many import solve_files
from hybrid.sat.solver import solve

__all__ = ["Result", "SatConfig", "Solver", "solve", "solve_files"]
