import itertools

import numpy as np
import pytest


class Oracle:
    """Formulas and their answers in plain Python, sharing nothing with the product."""

    @staticmethod
    def unsatisfied(clauses, literals):
        true = set(literals)
        return sum(true.isdisjoint(clause) for clause in clauses)

    @staticmethod
    def literals(values):
        return [index if value else -index for index, value in enumerate(values, 1)]

    def models(self, clauses, variables):
        every = map(self.literals, itertools.product((False, True), repeat=variables))
        return [model for model in every if not self.unsatisfied(clauses, model)]

    @staticmethod
    def random(variables, count, seed, widths=(3,), planted=True):
        """Clauses that a hidden assignment satisfies, if `planted`."""
        rng = np.random.default_rng(seed)
        hidden = rng.choice([-1, 1], variables + 1)
        clauses = []
        while len(clauses) < count:
            chosen = rng.choice(variables, rng.choice(widths), replace=False) + 1
            signs = rng.choice([-1, 1], len(chosen))
            if not planted or (signs == hidden[chosen]).any():
                clauses.append((chosen * signs).tolist())
        return clauses

    @staticmethod
    def pigeons(holes):
        """One more pigeon than there are holes: unsatisfiable."""
        seats = [[pigeon * holes + hole + 1 for hole in range(holes)] for pigeon in range(holes + 1)]
        return seats + [
            [-a, -b] for one, two in itertools.combinations(seats, 2) for a, b in zip(one, two, strict=True)
        ]

    @staticmethod
    def dimacs(clauses):
        variables = max((abs(literal) for clause in clauses for literal in clause), default=0)
        return f"p cnf {variables} {len(clauses)}\n" + "".join(" ".join(map(str, [*c, 0])) + "\n" for c in clauses)

    @staticmethod
    def read_output(text):
        """The status and the model in competition output, which must be well formed."""
        lines = text.splitlines()
        assert all(line[:2] in ("c ", "s ", "v ") and len(line) <= 4096 for line in lines)
        (status,) = [line[2:] for line in lines if line.startswith("s ")]
        numbers = [int(word) for line in lines if line.startswith("v ") for word in line.split()[1:]]
        assert numbers[-1:] == ([0] if status == "SATISFIABLE" else [])
        return status, numbers[:-1]


@pytest.fixture(scope="session")
def oracle():
    return Oracle()
