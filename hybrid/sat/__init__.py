"""A SAT solver that races CDCL against gradient search, local search and CDCL guided by the gradients."""

from hybrid.sat.answer import Result
from hybrid.sat.config import SatConfig
from hybrid.sat.many import solve_files
from hybrid.sat.solver import solve

__all__ = ["Result", "SatConfig", "solve", "solve_files"]
