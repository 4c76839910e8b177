"""The device-side steps of speculative decoding, on PyTorch tensors, for people who build other engines.

All run on the CPU and on CUDA, there on the current stream and without waiting, so a graph can capture them.
Indices and tokens are int32. Shapes, types and devices are always checked, and values only on the CPU.
"""

from .attention import PagedKv, Plan
from .cache import CommitSlots, commit_slots, compact_kv
from .drafting import (
    CatchUpInputs,
    CompactRows,
    PaddedRows,
    catch_up_inputs,
    drop_rejected,
    pad_rejected,
)
from .layers import Linear, rms_norm
from .sampling import Sampled, reject_chain, sample
from .trees import LevelInputs, Packed, TreeLayout, level_inputs, pack_slots, tree_layout
from .verifying import Accepted, Finish, Truncated, truncate, verify_chain, verify_tree

__all__ = [
    "Accepted",
    "CatchUpInputs",
    "CommitSlots",
    "CompactRows",
    "Finish",
    "LevelInputs",
    "Linear",
    "Packed",
    "PaddedRows",
    "PagedKv",
    "Plan",
    "Sampled",
    "TreeLayout",
    "Truncated",
    "catch_up_inputs",
    "commit_slots",
    "compact_kv",
    "drop_rejected",
    "level_inputs",
    "pack_slots",
    "pad_rejected",
    "reject_chain",
    "rms_norm",
    "sample",
    "tree_layout",
    "truncate",
    "verify_chain",
    "verify_tree",
]
