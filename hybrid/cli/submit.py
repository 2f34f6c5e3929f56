"""`hybrid submit`"""

import dataclasses
import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid import registry
from hybrid.buckets.urls import Local
from hybrid.cli.flags import given, parse
from hybrid.cli.run import find_command
from hybrid.console import say, visible
from hybrid.errors import UsageError
from hybrid.extras import require_extra
from hybrid.runs.config import config_fields
from hybrid.runs.secrets import is_secret, variable
from hybrid.submit.options import SHOWN, JobOptions, default_out
from hybrid.submit.package import Submission

_DESCRIPTION = (
    "Run a pipeline as a job on a Ray cluster: hybrid submit --address URL -- run PIPELINE ... Small inputs are sent "
    "with it, its output is shown here, and its run folder is brought back. Ctrl-C stops the job."
)


@dataclass(frozen=True, kw_only=True)
class SubmitConfig:
    address: str | None = None
    """The cluster's dashboard, such as http://127.0.0.1:8265; by default RAY_API_SERVER_ADDRESS or RAY_ADDRESS."""
    send: Local[tuple[Path, ...]] = ()
    """A further file or folder to send, which your code opens by a relative path. Repeat it for several."""
    name: str | None = None
    """How the job's name begins; by default "hybrid". The date and a random part follow."""
    env: tuple[str, ...] = ()
    """NAME=VALUE: a variable for the run and its workers. Repeat it for several."""
    pip: tuple[str, ...] = ()
    """A package for Ray to install on each node that the job uses, such as rdkit==2026.3. Repeat it for several."""
    insecure: bool = False
    """Use plain HTTP to another machine, where anybody on the way can read the token and the job."""
    no_wait: bool = False
    """Print the job's name and leave it running."""
    no_fetch: bool = False
    """Leave the outputs on the head node. --out and --proof are then paths there."""
    attach: str | None = None
    """Follow this job from its start, and bring back its outputs."""
    stop: str | None = None
    """Stop this job, and bring back its outputs."""
    list: bool = False
    """Show the jobs that you have submitted to the cluster."""


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    flags, words = argv[:split], argv[split + 1 :]
    if not words and "run" in flags:
        raise UsageError("put -- before the command: hybrid submit --address URL -- run PIPELINE ...")
    config = parse(SubmitConfig, flags, prog="hybrid submit", description=_DESCRIPTION)
    if sum(map(bool, (words, config.attach, config.stop, config.list))) != 1:
        raise UsageError("give one of: -- run PIPELINE ..., --attach JOB, --stop JOB, --list")
    for name in (
        () if words else ("send", "name", "env", "pip", *["no_wait"] * (not config.stop), *["no_fetch"] * config.list)
    ):
        if getattr(config, name):
            raise UsageError(f"--{name.replace('_', '-')} is for a new job: leave it out")
    variables: Any = {
        name: value if equals else None for name, equals, value in (text.partition("=") for text in config.env)
    }
    name = "hybrid" if config.name is None else config.name
    options = JobOptions(shlex.join(["hybrid", *words]), name, config.send, variables, config.pip)
    command = read_command(words) if words else None
    address = config.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address:
        raise UsageError("--address is required: the URL of the cluster's dashboard, such as http://127.0.0.1:8265")
    require_extra("cluster", "aiohttp")
    from hybrid.submit.client import SubmittedJob, own_jobs
    from hybrid.submit.jobs_api import JobServer

    server, fetch = JobServer(address, config.insecure), not config.no_fetch
    if config.list:
        for details in own_jobs(server):
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(details["start_time"] / 1000))
            columns = (
                details["submission_id"],
                details["status"].lower().ljust(9),
                started,
                details["metadata"]["title"],
            )
            print(visible("  ".join(columns)))
        return 0
    if command is None:
        job = SubmittedJob.find(server, config.attach or config.stop or "")
        if config.attach:
            return job.wait(fetch)
        server.stop(job.name)
        if not config.no_wait:
            job.wait(fetch, replay=False)
        return 0
    job = SubmittedJob.start(server, command, options, fetch)
    if not config.no_wait:
        say(f"job: {job.name}", job.quiet)
        return job.wait(fetch)
    print(job.name)
    if job.kept:
        say(f"its run folder will be {Path('~/hybrid-runs', job.kept)} on the head node, by default", job.quiet)
    say(f"to follow it and bring back its outputs: {job.command('--attach')}", job.quiet)
    say(f"to stop it: {job.command('--stop')}", job.quiet)
    return 0


def read_command(words: list[str]) -> Submission:
    """Checks the flags and their types. What depends on files is left to the cluster, which may have others."""
    match words[1:] if words[0] == "hybrid" else words:
        case ["run", pipeline, *flags] if ":" in pipeline or pipeline in registry.installed():
            command = find_command(pipeline)
        case _:
            raise UsageError(f"cannot submit {shlex.join(words[:3])}: give run, and then a pipeline or FILE.py:NAME")
    fields = config_fields(command.config)
    for name in ("out", "address", "config"):
        if name in fields and not fields[name].common:
            raise UsageError(f"a job needs --{name} for itself, so {pipeline} cannot be submitted: rename that field")
    values = given(command.config, command.rewrite_flags(flags), prog=f"hybrid run {pipeline}")
    settings: dict[str, Any] = {name: fields[name].convert(value, fields[name].flag) for name, value in values.items()}
    for field in fields.values():
        if is_secret(field, settings.get(field.name)):
            if settings.get(field.name):
                raise UsageError(
                    f"{field.flag} is a secret, and {SHOWN}: "
                    f"leave it out, and start the head node's Ray with the variable {variable(field)}"
                )
        elif field.default is dataclasses.MISSING and field.name not in settings:
            raise UsageError(f"{field.flag} is required")
        if field.kind is Path and field.default and field.name not in settings:
            settings[field.name] = field.convert(field.default, field.flag)
    # A run folder's config.yaml may hold the address of an earlier run.
    if settings.pop("address", None) and any(flag.partition("=")[0] == "--address" for flag in flags):
        raise UsageError("a job runs on the cluster that it is sent to: give --address before the --, and only there")
    has_out = bool(settings.get("out"))
    settings["out"] = settings.get("out") or default_out(pipeline.rpartition(":")[2])
    return Submission(pipeline, command, command.for_job(settings, has_out))
