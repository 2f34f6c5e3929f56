"""A trained policy, as a run folder holds it."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.buckets.access import here
from hybrid.buckets.urls import input_path, is_url
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.rl.arrays import Array
from hybrid.rl.encoder import open_session
from hybrid.rl.policy import Policy

FORMAT_VERSION = 2
_DTYPES = {"tensor(float)": "float32", "tensor(uint8)": "uint8", "tensor(bool)": "bool"}
# A policy is passed on without its run, and these may be paths on the machine that trained it.
_LOCAL = ("task", "robot", "motion")


def files(policy: Policy, description: Mapping[str, Any]) -> dict[str, bytes | str]:
    metadata = {name: json.dumps(value) for name, value in description.items() if name not in _LOCAL}
    return {"policy.onnx": policy.to_onnx(metadata), "policy.json": json.dumps(description, indent=2) + "\n"}


class ExportedPolicy:
    """Call it with a raw observation, or a batch of them, for deterministic actions within bounds.

    A policy with several `inputs`, such as `obs` and `action_mask`, takes a dict of them.
    `path` is the ONNX file that it runs, and `info` is `policy.json`.
    """

    def __init__(self, run: str | Path) -> None:
        require_extra("rl", "onnxruntime")
        given = input_path(run) if is_url(run) else Path(run)
        folder = given.parent if given.name == "policy.onnx" else given
        self.path, described = here(folder / "policy.onnx"), here(folder / "policy.json")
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
        from onnxruntime.capi import onnxruntime_pybind11_state as state

        try:
            return open_session(self._model)
        except (state.InvalidProtobuf, state.InvalidArgument, state.InvalidGraph, state.Fail):
            raise UsageError(f"{self.path}: not an ONNX model; resume the run to write the file again") from None

    @cached_property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape, without the batch, and the dtype of each, by name."""
        return {each.name: (tuple(each.shape[1:]), _DTYPES[each.type]) for each in self._session.get_inputs()}

    def __call__(self, obs: Any) -> Array:
        given, inputs = obs if isinstance(obs, Mapping) else {"obs": obs}, self.inputs
        if given.keys() != inputs.keys():
            raise UsageError(f"the policy takes a dict of {', '.join(inputs)}, and was given {', '.join(given)}")
        arrays = {name: _checked(name, given[name], *inputs[name]) for name in inputs}
        batches = {array.shape[: array.ndim - len(inputs[name][0])] for name, array in arrays.items()}
        if len(batches) > 1:
            raise UsageError(f"the policy's inputs must have the same batch, but they have {sorted(batches)}")
        feed = {name: array.reshape(-1, *inputs[name][0]) for name, array in arrays.items()}
        action: Array = self._session.run(["action"], feed)[0]
        return action if batches.pop() else action[0]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"ExportedPolicy({str(self.path)!r})"


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: str) -> Array:
    array, what = np.asarray(value), "observations" if name == "obs" else name
    if shape not in (array.shape, array.shape[1:]):
        batched = ", ".join(map(str, ("batch", *shape)))
        raise UsageError(f"the policy takes {what} of shape {shape} or ({batched}), not {array.shape}")
    if dtype == "uint8" and array.dtype.kind == "f":
        raise UsageError(f"the policy takes {what} as uint8, from 0 to 255, not as {array.dtype}")
    return array.astype(dtype, copy=False)
