"""cloudpickle, adapted to classes from a script or a notebook that travel back and forth with every item.

On loading such a class, cloudpickle overwrites the methods of the one that the process already has, and the copies
see a snapshot of the globals. A notebook would then ignore every later change to a variable. Here a class is defined
once in each process, and pickled once in each run.
"""

import functools
import io
import marshal
import pickle
import types
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import Any, ClassVar

import cloudpickle

_defined: weakref.WeakSet[type] = weakref.WeakSet()
_pickled: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_CLASS_BY_VALUE = 6
"""The length of cloudpickle's reduction of a class that cannot be imported."""


def dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None, *, together: bool = False) -> bytes:
    """With `together`, classes are pickled afresh, and share their globals with the rest of the value."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=None if buffers is None else buffers.append)
    pickler.together = together
    pickler.dump(value)
    return file.getvalue()


def forget_classes() -> None:
    """Call this before a run, since the globals that their methods use may have changed."""
    _pickled.clear()


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file's name, and a traceback from a script's stage would then show no line."""
    return marshal.loads, (marshal.dumps(code),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar = ChainMap({types.CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)
    together = False

    def reducer_override(self, value: Any) -> Any:
        is_class = isinstance(value, type)
        if is_class and not self.together and value in _pickled:
            return _load_class, (_pickled[value],)
        reduced = super().reducer_override(value)
        if not is_class or reduced is NotImplemented or len(reduced) != _CLASS_BY_VALUE:
            return reduced
        _defined.add(value)
        if not self.together:
            _pickled[value] = dumps(value, together=True)
            return _load_class, (_pickled[value],)
        create, arguments, state, _, _, set_state = reduced
        return create, arguments, (set_state, state), None, None, _define_once


@functools.lru_cache(maxsize=256)
def _load_class(data: bytes) -> Any:
    return pickle.loads(data)


def _define_once(kind: type, definition: tuple[Callable[[type, Any], object], Any]) -> None:
    if kind not in _defined:
        _defined.add(kind)
        set_state, state = definition
        set_state(kind, state)
