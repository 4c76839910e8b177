"""Checks an op's arguments against each other, and hands them to the engine's back end."""

import functools
import os
import re
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ..errors import Error

INT32_MAX = 2**31 - 1
AXIS = re.compile(r"([a-z_]+)([+-]\d+)?")


@functools.cache
def backend_on(device: torch.device, _process: int) -> _core.Device:
    """The back end for a device. Its threads do not survive a fork."""
    return _core.Device(torch.get_num_threads(), device.index if device.type == "cuda" else None)


def whole_number(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise Error(f"{name} is {value!r}, but must be a whole number from {low} to {high}")
    return int(value)


def host_range(size: int) -> Tensor:
    """A range on the CPU, for value checks, whatever PyTorch's default device is."""
    return torch.arange(size, device="cpu")


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


class Call:
    """One op call. The first tensor sets the device, and the first with a given axis sets its size."""

    def __init__(self, device: torch.device | None = None, owner: str = "", **sizes: int) -> None:
        self._device, self._owner = device, owner
        self._sizes = {axis: (size, owner) for axis, size in sizes.items()}
        self._arguments: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        assert self._device is not None
        return self._device

    @property
    def backend(self) -> _core.Device:
        with self.on_device():
            return backend_on(self.device, os.getpid())

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis][0]

    def check(self, name: str, tensor: object, axes: str, *dtypes: torch.dtype) -> Tensor:
        """Checks a tensor against `axes`, such as "batch nodes-1", and against any dtypes given."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise Error(f"{name} must be a dense torch.Tensor, but is a {type(tensor).__name__}")
        if dtypes and tensor.dtype not in dtypes:
            raise Error(f"{name} has the type {tensor.dtype}, but must have {' or '.join(map(str, dtypes))}")
        if self._device is None:
            self._device, self._owner = tensor.device, name
        if tensor.device.type not in ("cpu", "cuda"):
            raise Error(f"{name} is on {tensor.device}, but must be on the CPU or on CUDA")
        if tensor.device != self._device:
            raise Error(
                f"{name} is on {tensor.device}, but {self._owner} is on {self._device}; move it there"
            )
        fault = f"{name} has the shape {list(tensor.shape)}, but must be [{axes.replace(' ', ', ')}]"
        if tensor.ndim != len(axes.split()):
            raise Error(fault)
        for size, (axis, extra) in zip(tensor.shape, AXIS.findall(axes), strict=True):
            known, source = self._sizes.setdefault(axis, (size - int(extra or 0), name))
            if known < 0:
                raise Error(fault)
            if size != known + int(extra or 0):
                raise Error(f"{fault}, where {source} has {axis} = {known}")
        return tensor.detach()

    def take(
        self, name: str, tensor: object, axes: str, dtype: torch.dtype = torch.int32, key: str = ""
    ) -> Tensor:
        """Checks an argument, and keeps it for run()."""
        taken = self._arguments[key or name] = self.check(name, tensor, axes, dtype).contiguous()
        return taken

    def take_optional(self, name: str, tensor: object, axes: str, dtype: torch.dtype = torch.int32) -> None:
        self._arguments[name] = None if tensor is None else self.take(name, tensor, axes, dtype)

    @property
    def checks_values(self) -> bool:
        """Values are checked only on the CPU, since on a GPU that would synchronize."""
        return self.device.type == "cpu"

    def require(self, name: str, holds: Tensor, wanted: str) -> None:
        if not holds.all():
            raise Error(f"{name} must {wanted}, which fails at the index {(~holds).nonzero()[0].tolist()}")

    def within(self, name: str, low: float, high: float | Tensor, wanted: str = "") -> None:
        values = self._arguments[name]
        if self.checks_values and isinstance(values, Tensor):
            self.require(name, (values >= low) & (values <= high), wanted or f"be from {low} to {high}")

    def take_starts(self, starts: object, rows: int, key: str = "") -> Tensor:
        taken = self.take("starts", starts, "batch+1", key=key)
        if self["batch"] == 0 and rows > 0:
            raise Error(f"starts has no request, but there are {rows} rows")
        if self.checks_values:
            rises = (taken.diff(prepend=taken.new_zeros(1)) >= 0) & (taken <= rows) & (taken[0] == 0)
            self.require("starts", rises, f"rise from 0 to at most the {rows} rows")
        return taken

    def take_paging(self, lengths: object, block_table: object, block_size: int) -> None:
        self.take("lengths", lengths, "batch")
        self.take("block_table", block_table, "batch table_blocks")
        most = INT32_MAX // max(self["table_blocks"], 1)
        self._arguments["block_size"] = whole_number("block_size", block_size, 1, most)

    def require_room(self, added: Tensor, blocks: int | None = None) -> None:
        """The block table must cover the cached tokens and the new ones."""
        if not self.checks_values:
            return
        lengths, table, size = (self._arguments[name] for name in ("lengths", "block_table", "block_size"))
        self.within("lengths", 0, table.shape[1] * size - added, "leave room for the new rows in block_table")
        blocks = INT32_MAX // size if blocks is None else blocks
        is_used = (host_range(table.shape[1]) * size < (lengths + added)[:, None]) & (added > 0)[:, None]
        self.require("block_table", ~is_used | (table >= 0) & (table < blocks), f"name blocks below {blocks}")

    def require_path(self, path: Tensor, counts: Tensor, nodes: Tensor | None = None) -> None:
        depth = path.shape[1]
        self.require("counts", (counts >= 0) & (counts <= depth), f"be from 0 to the {depth} entries of path")
        is_unused = host_range(depth) >= counts[:, None]
        rises = path.diff(prepend=path.new_full((len(path), 1), -1)) > 0
        self.require("path", is_unused | rises, "rise from 0")
        if nodes is not None:
            self.require("path", is_unused | (path < nodes[:, None]), "name rows of its own request")

    def new(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def new_starts(self) -> Tensor:
        """The first request writes the leading 0, if there is one."""
        return self.new(self["batch"] + 1) if self["batch"] > 0 else self.new(1).zero_()

    def new_matrix(self, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return self.new(rows, round_up(cols, _core.STRIDE_UNIT), dtype=dtype)[:, :cols]

    def matrix(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The tensor with the aligned, zero-padded rows that the kernels read. Copies only if needed."""
        rows, cols = values.shape
        is_aligned = all(
            size % _core.STRIDE_UNIT == 0 for size in (cols, values.stride(0), values.data_ptr())
        )
        if values.dtype == dtype and is_aligned and values.stride(1) == 1 and values.stride(0) >= cols:
            return values
        padded = self.new(rows, round_up(cols, _core.STRIDE_UNIT), dtype=dtype)
        padded[:, cols:].zero_()
        return padded[:, :cols].copy_(values)

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def run(self, op: str, is_settled: bool = False, /, **more: object) -> None:
        """Runs an op. `is_settled` promises that no running kernel writes its weights, plan or old keys."""
        arguments = {
            name: torch.to_dlpack(value) if isinstance(value, Tensor) else value
            for name, value in (self._arguments | more).items()
        }
        with self.on_device():
            stream = torch.cuda.current_stream().cuda_stream if self.device.type == "cuda" else 0
            self.backend.run(op, stream, is_settled, **arguments)
