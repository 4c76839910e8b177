"""The engine's matmul and norm. A row's result has the same bits whatever the other rows and their number."""

import torch
from torch import Tensor

from ..errors import Error
from ._call import Call, whole_number

BITS = {None: 16, "int8": 8, "int4": 4}
WIDEST_NORM = 32768


def activations_of(call: Call) -> torch.dtype:
    return torch.bfloat16 if call.backend.has_bf16_activations() else torch.float32


class Linear:
    """x @ weight.T + bias. It keeps a packed copy of the weight, so make it outside a graph."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, quantization: str | None = None) -> None:
        """`weight` is bfloat16 [outputs, inputs]. `quantization` rounds it to "int8" or "int4"."""
        call = Call()
        weight = call.check("weight", weight, "outputs inputs", torch.bfloat16)
        self.device = call.device
        self.outputs = whole_number("the number of outputs in weight", call["outputs"], 1)
        self.inputs = whole_number("the number of inputs in weight", call["inputs"], 1)
        biases = (
            []
            if bias is None
            else call.check("bias", bias, "outputs", torch.bfloat16, torch.float32).tolist()
        )
        if quantization not in BITS:
            raise Error(f'quantization is {quantization!r}, but must be None, "int8" or "int4"')
        with call.on_device():
            self._weight = call.backend.pack(
                torch.to_dlpack(weight.cpu().contiguous()), biases, BITS[quantization]
            )

    def __call__(self, x: Tensor) -> Tensor:
        """From bfloat16 [rows, inputs] to float32 [rows, outputs]."""
        call = Call(self.device, "weight", inputs=self.inputs)
        x = call.check("x", x, "rows inputs", torch.bfloat16)
        out = call.new_matrix(call["rows"], self.outputs, torch.float32)
        if call["rows"] > 0:
            call.run("linear", True, x=call.matrix(x, activations_of(call)), weight=self._weight, out=out)
        return out


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Normalises each row of `x` and scales it by `weight`, in float32, and rounds that once to `dtype`."""
    call = Call()
    floats = torch.float32, torch.bfloat16
    x = call.check("x", x, "rows width", *floats)
    weight = call.check("weight", weight, "width", *floats)
    whole_number("the width of x", call["width"], 1, WIDEST_NORM)
    if dtype not in floats:
        raise Error(f"dtype is {dtype}, but must be torch.bfloat16 or torch.float32")
    if not isinstance(eps, int | float) or not eps >= 0:
        raise Error(f"eps is {eps!r}, but must be a number of at least 0")
    out = call.new_matrix(len(x), call["width"], dtype if dtype == torch.float32 else activations_of(call))
    if call["rows"] > 0:
        x, weight = call.matrix(x, torch.float32), call.matrix(weight[None], torch.float32)
        call.run("rms_norm", x=x, weight=weight, eps=eps, out=out)
    return out.to(dtype)
