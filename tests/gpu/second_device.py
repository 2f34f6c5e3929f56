"""A second torch device that holds its numbers on the CPU, with what matters of a GPU: its tensors do not mix with the
host's, reading one is a wait, and a captured graph replays its kernels and nothing of Python's.

It borrows the name `meta`. It does not see streams, pinning, generators or NCCL.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = "meta"
aten = torch.ops.aten
# The size of their result depends on the numbers, so the host waits for it.
_DATA_DEPENDENT = (
    aten.nonzero.default,
    aten.masked_select.default,
    aten._local_scalar_dense.default,
    aten.equal.default,
)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.shape})"

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside its SecondDevice")


class SecondDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.launches, self.captures, self._recording = [], 0, 0, None
        self.uploaded = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target, was_remote = kwargs.get("device"), any(isinstance(tensor, Remote) for tensor in tensors)
        is_remote = was_remote if target is None else torch.device(target).type == DEVICE
        if not (is_remote or was_remote):
            return operation(*args, **kwargs)
        self._account(operation, args, kwargs, tensors, is_remote)
        plain_args, plain_kwargs = tree_map(lambda leaf: getattr(leaf, "numbers", leaf), (args, kwargs))
        if target is not None:
            plain_kwargs["device"] = torch.device("cpu")
        result = operation(*plain_args, **plain_kwargs)
        if self._recording is not None:
            self._recording.append((operation, plain_args, plain_kwargs, result))
        if not is_remote:
            return result
        written = {id(tensor.numbers): tensor for tensor in tensors if isinstance(tensor, Remote)}

        def wrapped(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return written[id(leaf)] if id(leaf) in written and operation._schema.is_mutable else Remote(leaf)

        return tree_map(wrapped, result)

    def _account(self, operation, args, kwargs, tensors, is_remote):
        self.launches += not operation.is_view
        on_host = [tensor for tensor in tensors if not isinstance(tensor, Remote)]
        if operation in (aten._to_copy.default, aten.copy_.default):
            is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
            waits = (not is_remote or on_host) and not is_queued
            if is_remote and on_host:
                self.uploaded[on_host[0].dtype] += on_host[0].numel()
        else:
            assert not any(tensor.dim() for tensor in on_host), f"{operation} mixes devices"
            masks = operation in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
            waits = masks or operation in _DATA_DEPENDENT
        if waits:
            assert self._recording is None, f"{operation} waits for the device during a capture"
            self.waits.append(str(operation))

    def capture(self, work):
        """Stands in for `graphs.capture`."""
        self._recording = recording = []
        try:
            work()
        finally:
            self._recording = None
        self.captures += 1

        @torch.no_grad()
        def replay():
            self.launches += 1
            for operation, args, kwargs, captured in recording:
                if not operation.is_view:
                    for old, new in zip(tree_leaves(captured), tree_leaves(operation(*args, **kwargs)), strict=True):
                        if old is not new:
                            old.copy_(new)

        return replay
