"""Converts PyTorch tensors for LLM.update_weights()."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from .errors import Error

Weights = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

# What torch.compile, DistributedDataParallel and activation checkpoints add to a name.
WRAPPERS = re.compile(r"\b(_orig_mod|module|_checkpoint_wrapped_module)\.")

DTYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.bool: "BOOL",
}


def on_host(weights: Weights) -> Iterator[tuple[str, str, Sequence[int], object]]:
    """Yields each tensor's name, dtype, shape and bytes in host memory."""
    if not isinstance(weights, Iterable) or isinstance(weights, str | torch.Tensor):
        raise Error(f"weights is a {type(weights).__name__}, but must be a state_dict or named_parameters()")
    for entry in weights.items() if isinstance(weights, Mapping) else weights:
        match entry:
            case (str(name), torch.Tensor() as tensor):
                if tensor.dtype not in DTYPES:
                    raise Error(f"{name} has the type {tensor.dtype}; convert it to bfloat16 or float32")
                if tensor.is_meta or hasattr(tensor, "full_tensor"):
                    raise Error(f"{name} is sharded or has no data; gather it first")
                data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
                yield WRAPPERS.sub("", name), DTYPES[tensor.dtype], list(tensor.shape), torch.to_dlpack(data)
            case _:
                raise Error(f"weights holds {entry!r:.100}, but must hold names with their PyTorch tensors")
