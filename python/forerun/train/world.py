"""The processes that train together: one, or those that torchrun started."""

import os

import torch
from torch import Tensor, distributed

from .errors import TrainError


class World:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.leads = self.rank == 0
        self.gpu = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else None
        if self.gpu is None:
            self.device, self.dtype, self.batch_tokens = torch.device("cpu"), torch.float32, 1024
            self.hardware = "CPU"
        else:
            if self.gpu >= (gpus := torch.cuda.device_count()):
                raise TrainError(f"there are more processes than GPUs; use --nproc-per-node {gpus}")
            self.device, self.dtype, self.batch_tokens = torch.device("cuda", self.gpu), torch.bfloat16, 16384
            self.hardware = torch.cuda.get_device_name(self.device)
            torch.cuda.set_device(self.device)
            # cuDNN's attention would build a new plan for every batch shape.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if self.size > 1:
            distributed.init_process_group("gloo" if self.gpu is None else "nccl")

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def average(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor.div_(self.size))

    def agree(self, value: float) -> float:
        """Broadcasts rank 0's value."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(shared, 0)
        return float(shared)

    def close(self) -> None:
        if self.size > 1:
            distributed.destroy_process_group()
