"""Reading and compiling MJCF, with MuJoCo's complaints turned into errors that name the file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.sax.saxutils import quoteattr

import mujoco

from hybrid.errors import UsageError


def read_model(path: Path) -> mujoco.MjSpec:
    if not path.is_file():
        raise UsageError(f"{path}: no such file; give an MJCF file")
    try:
        if path.suffix == ".xml":
            return mujoco.MjSpec.from_file(str(path.absolute()))
        # MuJoCo goes by the suffix, and knows neither .XML nor .mjcf; but it includes a file of any name.
        spec = mujoco.MjSpec.from_string(f"<mujoco><include file={quoteattr(str(path.absolute()))}/></mujoco>")
        spec.modelfiledir = str(path.absolute().parent)
        return spec
    except ValueError as error:
        raise UsageError(f"{path}: not a model that MuJoCo can read: {_one_line(error)}") from error


@contextmanager
def known_warnings_hidden() -> Iterator[None]:
    with warnings.catch_warnings():
        # Gymnasium's HalfCheetah uses this attribute, and nobody who trains on it can change that.
        warnings.filterwarnings("ignore", message=".*settotalmass")
        yield


def compile_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    with known_warnings_hidden():
        try:
            return spec.compile()
        except ValueError as error:
            raise UsageError(f'the model "{spec.modelname}" does not compile: {_one_line(error)}') from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
