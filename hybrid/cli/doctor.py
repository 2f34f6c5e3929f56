"""`hybrid doctor`: what this machine has, what it lacks, and how to mend that. It uses no network."""

import ctypes.util
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from hybrid.accelerators.gpus import how_to_enable
from hybrid.buckets.urls import Local
from hybrid.cache import cache_folder
from hybrid.cli.flags import parse
from hybrid.cli.probes import Sight, look
from hybrid.cluster.machine import local_machine
from hybrid.console import counted, listed, say, visible
from hybrid.errors import UsageError
from hybrid.extras import install_command
from hybrid.fold.alphafold.parameters import find_parameters, parameters_id
from hybrid.fold.draft.weights import CHECKPOINT, REPOSITORIES

_GIB = 1 << 30
_EXTRAS = {
    "rl": "hybrid run rl",
    "fold": "hybrid run fold",
    "relax": "--relax",
    "motrix": "--backend motrix",
    "cluster": "hybrid submit",
    "cloud": "s3:// and gs://",
}
# The essential libraries that have native code, each with the extra that installs it.
_LIBRARIES = {
    "ray": "",
    "jax": "",
    "pynvml": "",
    "numba": "",
    "pysat.solvers": "",
    "torch": "rl",
    "mujoco": "rl",
    "pyhmmer": "fold",
}
_NAMES = {"ray": "Ray", "jax": "JAX", "torch": "torch", "pynvml": "NVML"}
_BASE_INSTALL = "pip install . in hybrid's checkout"
_ROBOTS = {"unitree_go2": "go2-walk", "unitree_g1": "g1-walk"}
_DEFAULT_WEIGHTS = Path("downloads/alphafold2")


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    weights: Local[Path | None] = None
    """A folder of AlphaFold2's parameters to check; by default downloads/alphafold2, if it is there."""
    timeout: float = 90.0
    """Seconds to wait for the libraries to load."""

    def __post_init__(self) -> None:
        if not 0 < self.timeout <= 86_400:
            raise UsageError(f"--timeout {self.timeout:g}: must be above 0 and at most 86,400")


@dataclass(frozen=True)
class Finding:
    state: Literal["ok", "absent", "problem"]
    """Something is `absent` if only a feature needs it, and a `problem` if it is there and does not work."""
    name: str
    text: str
    fix: str = ""


def main(argv: list[str]) -> int:
    description = (
        "Check the devices, libraries, models and programs that runs need. Exits with 1 if there is a problem."
    )
    config = parse(DoctorConfig, argv, prog="hybrid doctor", description=description)
    topics = {
        "Machine": _machine(),
        "Devices and libraries": _libraries(config.timeout),
        "Extras": _extras(),
        "Models": _models(config.weights),
        "Programs": _programs(),
    }
    problems = 0
    for topic, findings in topics.items():
        print(topic, flush=True)
        for finding in findings:
            problems += finding.state == "problem"
            state = finding.state.upper() if finding.state == "problem" else finding.state
            print(visible(f"  {state:<8} {finding.name:<13} {finding.text}"))
            if finding.fix:
                print(visible(f"{'':25}fix: {finding.fix}"))
    sys.stdout.flush()
    say(f"{counted(problems, 'problem')} found" if problems else "no problems found")
    return int(problems > 0)


def _machine() -> Iterator[Finding]:
    machine = local_machine(gpus=0)
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("ok", "CPU", f"{counted(machine.cpus, 'core')}, {machine.memory / _GIB:.1f} GiB of memory")
    if Path("/dev/shm").is_dir() and (size := shutil.disk_usage("/dev/shm").total) < _GIB:
        text = f"{size / 2**20:.0f} MiB, too little for Ray to keep large items in memory"
        yield Finding("absent", "/dev/shm", text, "start the container with --shm-size=8g or more")
    cache = cache_folder("")
    try:
        nearest = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        yield Finding("ok", "cache", f"{cache}, {shutil.disk_usage(nearest).free / _GIB:,.0f} GiB free")
    except OSError as error:
        yield Finding(
            "problem", "cache", f"cannot write in {cache}: {error.strerror}", "set HYBRID_CACHE to another folder"
        )
    if address := os.environ.get("RAY_ADDRESS"):
        yield Finding("ok", "RAY_ADDRESS", f"runs will join {address}, which is not checked here")


def _libraries(timeout: float) -> Iterator[Finding]:
    try:
        gpus = local_machine().gpus
    except UsageError as error:
        gpus = 0
        yield Finding("problem", "nvidia-smi", str(error).partition(";")[0], "reinstall NVIDIA's driver, and reboot")
    present = [name for name, extra in _LIBRARIES.items() if not extra or importlib.util.find_spec(name)]
    sights = look(present, timeout)
    nvidia = sights["pynvml"].devices
    if gpus:
        yield Finding("ok", "hybrid", f"will use {counted(gpus, 'GPU')}")
    elif nvidia:
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        fix = "unset CUDA_VISIBLE_DEVICES" if hidden else f"put nvidia-smi on the PATH, or pass --gpus {len(nvidia)}"
        yield Finding("absent" if hidden else "problem", "hybrid", f"will use none of {_devices(nvidia)}", fix)
    else:
        yield Finding("ok", "hybrid", "finds no NVIDIA or AMD GPU; accelerator stages will run on CPU cores")
    for library, sight in sights.items():
        yield _library(library, sight, gpus)


def _devices(names: list[str]) -> str:
    return listed([f"{count} × {name}" for name, count in Counter(names).items()]) or "no GPU"


def _library(library: str, sight: Sight, gpus: int) -> Finding:
    name = _NAMES.get(library, library.partition(".")[0])
    if sight.error:
        install = install_command(_LIBRARIES[library]) if _LIBRARIES[library] else _BASE_INSTALL
        fix = f"uninstall it, then run {install}"
        if library == "pynvml" and sight.error.startswith("NVMLError"):
            fix = "reboot, and reinstall NVIDIA's driver if that does not help"
        elif "no answer" in sight.error:
            fix = "on a slow disk raise --timeout; else see whether nvidia-smi hangs too, and reboot if it does"
        return Finding("problem", name, sight.error, fix)
    if library not in _NAMES:
        return Finding("ok", name, f"{sight.version} loads".strip())
    text = f"{sight.version} sees {_devices(sight.devices)}".strip()
    if library == "pynvml":
        return Finding("ok", name, text if sight.devices else "sees no GPU; reports will have no GPU utilisation")
    if gpus and not sight.devices:
        fixes = {
            "ray": f"start the Ray of a cluster with --num-gpus {gpus}; a private one is told",
            "jax": f"{how_to_enable('JAX')}, or pass --gpus 0",
            "torch": f"{how_to_enable('torch')}, or pass --gpus 0",
        }
        return Finding("absent" if library == "ray" else "problem", name, text, fixes[library])
    return Finding("ok", name, text)


def _extras() -> Iterator[Finding]:
    try:
        requirements = [Requirement(line) for line in importlib.metadata.requires("hybrid") or ()]
    except importlib.metadata.PackageNotFoundError:
        yield Finding("problem", "hybrid", "it is not installed, so what it needs is unknown", f"run {_BASE_INSTALL}")
        return
    for extra, use in {"": "the engine and sat", **_EXTRAS}.items():
        own = [
            requirement
            for requirement in requirements
            if (requirement.marker.evaluate({"extra": extra}) if requirement.marker else not extra)
        ]
        missing, wrong = _unmet(own)
        name, fix = extra or "base", f"run {install_command(extra) if extra else _BASE_INSTALL}"
        if wrong or (missing and not extra):
            yield Finding(
                "problem", name, "; ".join([*wrong, *(f"{requirement} is missing" for requirement in missing)]), fix
            )
        elif missing:
            yield Finding(
                "absent", name, f"for {use}; lacks {listed(missing[:3] + ['more'] * (len(missing) > 3))}", fix
            )
        else:
            yield Finding("ok", name, f"for {use}")


def _unmet(requirements: list[Requirement]) -> tuple[list[str], list[str]]:
    """The names of those that are missing, and a remark on each that has the wrong version."""
    missing, wrong = [], []
    for requirement in requirements:
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(requirement.name)
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            wrong.append(f"{requirement.name} is {version}, and must be {requirement.specifier}")
        for extra in requirement.extras:
            theirs = map(Requirement, importlib.metadata.requires(requirement.name) or ())
            added = [their for their in theirs if their.marker and their.marker.evaluate({"extra": extra})]
            missing += _unmet(added)[0]
    return list(dict.fromkeys(missing)), wrong


def _models(weights: Path | None) -> Iterator[Finding]:
    sizes = []
    if importlib.util.find_spec("huggingface_hub"):
        from huggingface_hub import try_to_load_from_cache

        sizes = [
            size for size, name in REPOSITORIES.items() if isinstance(try_to_load_from_cache(name, CHECKPOINT), str)
        ]
    if sizes:
        yield Finding("ok", "ESM-2", f"{listed(sizes)}, for the draft model; other sizes are downloaded at first use")
    else:
        fix = f"offline, pass --esm a folder with its {CHECKPOINT}"
        yield Finding("absent", "ESM-2", "for the draft model; downloaded at first use", fix)
    yield _alphafold(weights)
    if importlib.util.find_spec("mujoco_menagerie"):
        import mujoco_menagerie

        cache = mujoco_menagerie.Cache()
        for robot, task in _ROBOTS.items():
            if (cache.root / robot).is_dir() if cache.root else cache.is_cached(mujoco_menagerie.get(robot)):
                yield Finding("ok", robot, f"for {task}")
            else:
                yield Finding("absent", robot, f"for {task}; downloaded at first use", "offline, pass --robot FILE")


def _alphafold(weights: Path | None) -> Finding:
    folder, found = weights or _DEFAULT_WEIGHTS, Counter[bool]()
    for model, multimer in ((model, multimer) for model in range(1, 6) for multimer in (False, True)):
        try:
            path = find_parameters(folder, model, multimer)
        except UsageError:
            continue
        try:
            parameters_id(path, multimer)
        except UsageError as error:
            text, _, fix = str(error).partition("; ")
            return Finding("problem", "AlphaFold2", text, fix or "make it readable")
        found[multimer] += 1
    if not found:
        fix = "run hybrid download alphafold2, or name their folder with --weights"
        return Finding("problem" if weights else "absent", "AlphaFold2", f"no parameters in {folder}", fix)
    text = f"{found[False]} of 5 monomer and {found[True]} of 5 multimer models in {folder}"
    return Finding(
        "ok", "AlphaFold2", text, "" if found.total() == 10 else "run hybrid download alphafold2 for the rest"
    )


def _programs() -> Iterator[Finding]:
    graphics = ctypes.util.find_library("EGL") or ctypes.util.find_library("OSMesa")
    programs = [
        ("mmseqs", shutil.which("mmseqs"), "--search mmseqs2", "mmseqs2"),
        ("C++ compiler", shutil.which(os.environ.get("CXX") or "c++"), "rl's --compile", "g++"),
        ("EGL or OSMesa", graphics, "hybrid eval --video", "libegl1 libgl1-mesa-dri"),
    ]
    for name, found, use, packages in programs:
        if found:
            yield Finding("ok", name, f"{found}, for {use}")
        else:
            yield Finding("absent", name, f"for {use}", f"apt install {packages}, or the like")
