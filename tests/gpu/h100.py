"""XLA's own compiler for an H100, on a machine with no GPU. It gives a program's kernels and memory, and cannot run it.

Nothing is autotuned, so a real card may split a few matrix products differently.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
from jax.experimental import topologies
from jaxlib import _jax

from hybrid.accelerators.selfcheck import memory_of

_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency", "after-all")


@dataclass(frozen=True)
class Cost:
    launches: int
    """Kernels and copies in one run. A loop of unknown length counts once."""
    open_loops: int
    """Loops whose length the compiler does not know. The host waits for the device at each turn of one."""
    scatters: int
    fused_kernels: int
    """Calls of a Pallas kernel in the program's text."""
    memory: int
    bytes_moved: float
    """By XLA's cost analysis, which counts a loop's body once."""


@cache
def _sharding():
    spec = Path(__file__).with_name("h100.txtpb").read_text()
    (device,) = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=spec).devices
    return jax.sharding.SingleDeviceSharding(device)


def on_card(arrays):
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=_sharding()), arrays)


def cost(jitted, *arguments, **options):
    """The arrays among `arguments` must be `on_card`."""
    compiled = jitted.lower(*arguments, **options).compile()
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def launches(name):
        total = 0
        for line in bodies[name].splitlines():
            operation = re.search(r" ([a-z][\w-]*)\(", line.partition(" = ")[2])[1]
            inner = re.findall(r"(?:body|condition|to_apply)=%([\w.-]+)", line)
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                total += (int(trips[1]) if trips else 1) * sum(map(launches, inner[-1:] if trips else inner))
            elif operation == "call":
                total += launches(inner[0])
            else:
                total += operation not in _FREE
        return total

    # A client that only compiles has no cost analysis, so the CPU's is asked about the H100's program.
    (module,) = compiled.runtime_executable().hlo_modules()
    return Cost(
        launches=launches(re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]),
        open_loops=sum(" while(" in line and "known_trip_count" not in line for line in text.splitlines()),
        scatters=text.count(" scatter("),
        fused_kernels=text.count('custom_call_target="__gpu$xla.gpu.triton"'),
        memory=memory_of(compiled),
        bytes_moved=_jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["bytes accessed"],
    )
