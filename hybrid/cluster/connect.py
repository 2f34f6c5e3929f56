"""Finding out, within seconds, whether this machine can join the Ray at an address.

Ray retries a wrong address for minutes, in native code that cannot be interrupted and that writes to the terminal. So
the first contact is made by a child process, which can be killed.
"""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from hybrid.cluster.processes import die_with_parent, python_command
from hybrid.cluster.ray_internals import survey
from hybrid.errors import UsageError

TOKEN_ADVICE = (
    "put what `ray get-auth-token` prints on the head node in ~/.ray/auth_token or RAY_AUTH_TOKEN "
    "(for a cluster without tokens, set RAY_AUTH_MODE=disabled)"
)
_PATIENCE = 6.0
_NOT_THE_HEAD = "what listens there does not answer as Ray's head does; its usual port is 6379"
_SUBMIT = "from any other machine, use hybrid submit --address http://HEAD:8265 -- run ..., or hybrid.submit.run()"


@dataclass(frozen=True)
class Contact:
    address: str
    """HOST:PORT, even if `auto` was asked for."""
    autoscales: bool
    shares_folder: bool
    """Whether it has several nodes, all on this machine and with one temporary folder."""


def contact(address: str, named_by: str = "--address") -> Contact:
    """Raises UsageError, with the cause and the fix, unless a driver on this machine can join."""
    try:
        if address != "auto":
            _knock(address)
        answer = _ask_child(address)
    except UsageError as error:
        answer = {"error": str(error)}
    if "error" in answer:
        raise UsageError(f"{named_by} {address}: {answer['error']}")
    return Contact(**answer)


def _knock(address: str) -> None:
    if "://" in address:
        raise UsageError(f"on a node of the cluster, give the head's HOST:PORT (6379 by default) or auto; {_SUBMIT}")
    try:
        target = urlsplit(f"//{address}")
        if not target.hostname or not target.port:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((target.hostname, target.port), timeout=_PATIENCE).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Ray cluster there ({getattr(error, 'strerror', None) or error})") from None


def _ask_child(address: str) -> dict[str, Any]:
    command = [*python_command(__name__), address]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, bufsize=0) as child:
        try:
            # The caller will need it, and the child's own import must not count against the cluster.
            import ray  # noqa: F401

            assert child.stdout
            child.stdout.readline()
            output, errors = child.communicate(timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            raise UsageError(_NOT_THE_HEAD) from None
        finally:
            child.kill()
    if child.returncode:
        said = [line for line in errors.decode(errors="replace").splitlines() if line.strip()]
        raise UsageError(f"Ray cannot connect: {next((line for line in said if ' C ' in line), ''.join(said[-1:]))}")
    answer: dict[str, Any] = json.loads(output.splitlines()[-1])
    return answer


def main() -> None:
    die_with_parent()
    import ray

    print(flush=True)
    try:
        answer = _look(sys.argv[1])
    except ray.exceptions.AuthenticationError:
        answer = {"error": f"the cluster's token is missing or wrong here: {TOKEN_ADVICE}"}
    except ConnectionError:
        answer = {"error": f"no Ray is running on this machine; {_SUBMIT}"}
    except ray.exceptions.RpcError:
        answer = {"error": _NOT_THE_HEAD}
    except UsageError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)


def _look(address: str) -> dict[str, Any]:
    found, nodes, local = survey(address, _PATIENCE)
    if not local:
        raise UsageError(f"this machine is not one of the cluster's nodes; {_SUBMIT}")
    return {
        "address": found,
        # `ray up` and KubeRay tell each node which instance it is, for the autoscaler's sake.
        "autoscales": any(node.instance_id for node in nodes),
        "shares_folder": local == len(nodes) > len({node.temp_dir for node in nodes}) == 1,
    }
