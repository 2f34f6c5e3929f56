"""Arrow tables, DataFrames and tensors. No library is imported to find out whether a value is one."""

import sys
from typing import Any


def is_a(value: Any, module: str, *classes: str) -> bool:
    return any(type(value) is getattr(sys.modules.get(module), name, None) for name in classes)


def is_arrow(value: Any) -> bool:
    return is_a(value, "pyarrow", "Table", "RecordBatch")


def row_count(value: Any) -> int | None:
    """None unless it is a table."""
    return len(value) if is_arrow(value) or is_a(value, "pandas", "DataFrame") else None


def slice_rows(table: Any, start: int, end: int) -> Any:
    return table.slice(start, end - start) if is_arrow(table) else table.iloc[start:end].copy()


def arrow_bytes(table: Any) -> Any:
    """Its own rows alone, where a pickle would hold all of the buffers that a slice points into."""
    import pyarrow

    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def arrow_from(data: Any, is_batch: bool) -> Any:
    import pyarrow

    reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(data))
    return reader.read_next_batch() if is_batch else reader.read_all()


def is_plain_tensor(value: Any) -> bool:
    if not is_a(value, "torch", "Tensor"):
        return False
    return bool(value.layout == sys.modules["torch"].strided and not (value.is_quantized or value.is_nested))


def tensor_parts(tensor: Any) -> tuple[str, list[int], Any]:
    """Its type, its shape and its own bytes alone, where a pickle of a row would hold the whole batch."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), flat.view(sys.modules["torch"].uint8).numpy()


def tensor_from(kind: str, shape: list[int], data: Any, requires_grad: bool = False) -> Any:
    import torch

    dtype, content = getattr(torch, kind), bytearray(data)
    tensor = torch.frombuffer(content, dtype=dtype).reshape(shape) if content else torch.empty(shape, dtype=dtype)
    return tensor.requires_grad_(requires_grad)
