import collections
import functools
import os
import re
import subprocess
import sys

import numpy as np

from hybrid.pipelines import content_id

PROGRAM = """
import dataclasses, logging, re
import numpy as np
from hybrid.pipelines import content_id
LIMIT = {limit}
log = logging.getLogger("x")
def helper(x):
    log.info("x")
    return np.sqrt(x) < LIMIT and x not in {{"a", "b", "c"}}
@dataclasses.dataclass
class Stage:
    words: set
    pattern = re.compile("a+")
    def __call__(self, batch):
        return [helper(x) for x in batch]
print(content_id(Stage({{"p", "q", "r"}})))
"""


def id_in_new_process(program, seed):
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return subprocess.check_output([sys.executable, "-c", program], env=environment)


def test_an_id_is_the_same_in_every_process_until_code_that_it_uses_changes():
    first = id_in_new_process(PROGRAM.format(limit=1), 1)
    assert id_in_new_process("# A new comment.\n" + PROGRAM.format(limit=1), 2) == first
    assert id_in_new_process(PROGRAM.format(limit=2), 1) != first


def test_values_that_differ_have_different_ids():
    loop = []
    loop.append(loop)
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, None, ["a", "b"], ["ab"], [["a"], "b"], loop]
    values += [np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.float32(1), np.float32(2), range(2), range(3)]
    values += [collections.deque([1]), collections.deque([2]), re.compile("a"), re.compile("b"), np.sin, np.cos]
    values += [functools.partial(max, 1), functools.partial(max, 2), 10**5000, "a".upper, "b".upper, abs, max]
    assert len({content_id(value) for value in values}) == len(values)
