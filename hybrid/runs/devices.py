"""Running on CPU cores, and saying so, where this machine's GPU is of no use to a pipeline's framework."""

import dataclasses
from typing import TypeVar

from hybrid.cluster.gpus import Framework, count_gpus, how_to_enable, is_supported
from hybrid.cluster.session import would_be_private
from hybrid.runs.config import RunConfig
from hybrid.runs.progress import say

Config = TypeVar("Config", bound=RunConfig)


def within_support(config: Config, framework: Framework) -> Config:
    """`config`, with no GPUs if it leaves them to us and `framework` was not built for them."""
    is_here = config.executor == "inline" or would_be_private(config.address)
    if config.gpus is not None or not is_here or not count_gpus() or is_supported(framework):
        return config
    say(f"warning: running on CPU cores, since {framework} is not installed for this GPU; {how_to_enable(framework)}")
    return dataclasses.replace(config, gpus=0)
