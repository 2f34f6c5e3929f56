"""`open_run`: the machine and the run folder, for a pipeline that has to know them before it is wired."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from hybrid.accelerators.gpus import Framework, count_gpus, how_to_enable, is_supported
from hybrid.cluster.machine import Machine, local_machine
from hybrid.cluster.session import Session, sharing_local_ray, would_be_private
from hybrid.console import say
from hybrid.runs.config import RunConfig, run_config, with_options
from hybrid.runs.folder import RunFolder, default_folder

Config = TypeVar("Config")


class RunSession(Generic[Config]):
    """What `open_run` gives. Pass its `config` to `Pipeline.run`."""

    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        self.config, self._common, self._stack = config, run_config(config), stack
        self.on_cluster = not (self._common.executor == "inline" or would_be_private(self._common.address))
        """Whether workers may be on other machines."""

    @cached_property
    def machine(self) -> Machine:
        """What the run may use. A cluster is joined to find out."""
        common = self._common
        if not self.on_cluster:
            return local_machine(common.cpus, common.gpus)
        return self._stack.enter_context(contextlib.closing(Session(common.address, common.cpus, common.gpus))).machine

    @cached_property
    def local_machine(self) -> Machine:
        """The cores and memory that `local` stages have."""
        cpus = self._common.cpus
        return local_machine(min(cpus, local_machine(gpus=0).cpus) if cpus and self.on_cluster else cpus, gpus=0)

    def folder(self, name: str, identity: Mapping[str, Any] | None = None, inputs: Iterable[Path] = ()) -> RunFolder:
        """Open `out`, or a new folder under `runs`, until the session ends. The arguments are `RunFolder.open`'s."""
        common = self._common
        path = common.out or default_folder(name, create=not common.dry_run)
        return self._stack.enter_context(RunFolder.open(path, name, identity, inputs, dry_run=common.dry_run))


@overload
def open_run(*, framework: Framework | None = None, **options: Any) -> "_Opening[RunConfig]": ...
@overload
def open_run(config: Config, *, framework: Framework | None = None, **options: Any) -> "_Opening[Config]": ...
def open_run(config: Any = None, *, framework: Framework | None = None, **options: Any) -> "_Opening[Any]":
    """Hold the machine, and any folder that is opened, for the length of a `with` block.

    Runs inside the block share one Ray, so only the first waits for it to boot.

    Args:
        config: A `RunConfig`, or any config that `Command.run` is given.
        framework: `"JAX"` or `"torch"`. If it was not built for this machine's GPU, the session's config has no GPUs,
            and a warning says what to install.
        options: Override the fields of `config`.

    >>> from hybrid.pipelines import Pipeline
    >>> with open_run(cpus=2, executor="inline") as session:
    ...     pipeline = Pipeline("sum").stage(lambda batch: [sum(pair) for pair in batch])
    ...     print(session.machine.cpus, pipeline.run([(1, 2)], session.config).results)
    2 [3]
    """
    return _opened(with_options(config or RunConfig(), options), framework)


_Opening = contextlib.AbstractContextManager[RunSession[Config]]


@contextlib.contextmanager
def _opened(config: Any, framework: Framework | None) -> Iterator[RunSession[Any]]:
    common = run_config(config)
    is_here = common.executor == "inline" or would_be_private(common.address)
    if framework and is_here and common.gpus is None and count_gpus() and not is_supported(framework):
        advice = how_to_enable(framework)
        say(f"warning: running on CPU cores, since {framework} is not installed for this GPU; {advice}")
        config, common = with_options(config, {"gpus": 0}), dataclasses.replace(common, gpus=0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(sharing_local_ray(common.cpus, common.gpus))
        yield RunSession(config, stack)
