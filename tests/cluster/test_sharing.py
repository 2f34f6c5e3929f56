"""sat's parallel search on three nodes."""

import contextlib
import json

import dratify
import pytest

from tests.cluster.nodes import Nodes
from tests.cluster.users import User, wait_until
from tests.pipelines.test_nodes import HASTY
from tests.sat.conftest import Oracle


@pytest.mark.long
@pytest.mark.timeout(900)
def test_workers_on_three_nodes_share_clauses_and_outlive_the_loss_of_one():
    with Nodes(env=HASTY) as cluster, contextlib.closing(User(cluster)) as user:
        nodes = [cluster.add(cpus=1, env=HASTY) for _ in range(3)]

        def events(kind, stage):
            log = user.folder / "out/events.jsonl"
            lines = log.read_text().splitlines(keepends=True) if log.exists() else []
            every = (json.loads(line) for line in lines if line.endswith("\n"))
            return [event for event in every if (event["event"], event.get("stage")) == (kind, stage)]

        def nodes_that_imported():
            node_of = {event["replica"]: event["node"] for event in events("ready", "parallel")}
            figures = events("figures", "parallel")
            return {node_of[event["replica"]] for event in figures if event["figures"]["imported_clauses"]}

        # Pigeons are unsatisfiable, and these take the three workers about half a minute.
        user.write("f.cnf", Oracle.dimacs(Oracle.pigeons(10)))
        process = user.start("run", "sat", "f.cnf", "--lanes", "parallel", "--address", cluster.address, "--out", "out")
        wait_until(lambda: nodes_that_imported() == set(nodes))
        cluster.kill(nodes[0])
        assert process.poll() is None
        output, errors = process.communicate()
        assert (process.returncode, "s UNSATISFIABLE" in output) == (20, True), errors

        user.write("small.cnf", text := Oracle.dimacs(Oracle.pigeons(7)))
        user.run(
            "run", "sat", "small.cnf", "--lanes", "parallel", "--address", cluster.address, "--proof", "p", code=20
        )
        assert dratify.check_proof(dratify.parse_dimacs(text), (user.folder / "p").read_text()).ok
