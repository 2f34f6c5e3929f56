"""What a private Ray runs to start a worker.

Ray's own launcher imports all of Ray only to set a worker's variables, which doubles the cost of starting an actor.
This one imports nothing of Ray or of this package, and hands anything beyond variables to Ray's.
"""

import json
import os
import sys
from pathlib import Path

_CONTEXT = "--serialized-runtime-env-context="


def main() -> None:
    contexts = [json.loads(word.removeprefix(_CONTEXT) or "{}") for word in sys.argv if word.startswith(_CONTEXT)]
    context = contexts[0] if contexts else {}
    variables = context.pop("env_vars", {})
    is_plain = (
        "--language=PYTHON" in sys.argv
        and all(value == sys.executable or not value for value in context.values())
        and not any("$" in value for value in variables.values())
    )
    if is_plain:
        arguments = [word for word in sys.argv[1:] if not word.startswith((_CONTEXT, "--language="))]
        os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)
    worker = next(word for word in sys.argv[1:] if word.endswith(".py"))
    os.execv(sys.executable, [sys.executable, str(Path(worker).with_name("setup_worker.py")), *sys.argv[1:]])


if __name__ == "__main__":
    main()
