"""A trained policy, as a run folder holds it."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.rl.arrays import Array
from hybrid.rl.policy import Policy

FORMAT_VERSION = 2
# A policy is passed on without its run, and these may be paths on the machine that trained it.
_LOCAL = ("task", "robot", "motion")


def files(policy: Policy, description: Mapping[str, Any]) -> dict[str, bytes | str]:
    metadata = {name: json.dumps(value) for name, value in description.items() if name not in _LOCAL}
    return {"policy.onnx": policy.to_onnx(metadata), "policy.json": json.dumps(description, indent=2) + "\n"}


class ExportedPolicy:
    """Call it with raw observations, [n] or [batch, n], for deterministic actions within bounds.

    `path` is the ONNX file that it runs, and `info` is `policy.json`.
    """

    def __init__(self, run: str | Path) -> None:
        require_extra("rl", "onnxruntime")
        folder = Path(run).parent if Path(run).name == "policy.onnx" else Path(run)
        self.path, described = folder / "policy.onnx", folder / "policy.json"
        try:
            self._model = self.path.read_bytes()
            self.info: dict[str, Any] = json.loads(described.read_bytes())
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}; name the folder of a `hybrid run rl`") from None
        except ValueError as error:
            raise UsageError(f"{described}: not valid JSON: {error}") from None
        kinds = {"format_version": int, "task": str, "backend": str, "observation_size": int, "action_size": int}
        for name, kind in kinds.items():
            if not isinstance(self.info, dict) or not isinstance(self.info.get(name), kind):
                raise UsageError(f'{described}: "{name}" is missing or altered; resume the run to write the file again')
        if self.info["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{described} has format {self.info['format_version']}, from a later release; upgrade hybrid"
            )

    @cached_property
    def _session(self) -> Any:
        import onnxruntime
        from onnxruntime.capi import onnxruntime_pybind11_state as state

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            return onnxruntime.InferenceSession(self._model, options, providers=["CPUExecutionProvider"])
        except (state.InvalidProtobuf, state.InvalidArgument, state.InvalidGraph, state.Fail):
            raise UsageError(f"{self.path}: not an ONNX model; resume the run to write the file again") from None

    def __call__(self, obs: Array) -> Array:
        obs, size = np.asarray(obs, np.float32), self.info["observation_size"]
        if obs.ndim not in (1, 2) or obs.shape[-1] != size:
            raise UsageError(f"the policy takes observations of shape ({size},) or (batch, {size}), not {obs.shape}")
        action: Array = self._session.run(["action"], {"obs": np.atleast_2d(obs)})[0]
        return action if obs.ndim == 2 else action[0]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"ExportedPolicy({str(self.path)!r})"
