"""Exact speculative decoding for Hugging Face models, with vLLM's names.

Only `forerun.ops`, `LLM.update_weights` and the trainer need PyTorch.
"""

from .async_llm import AsyncLLM
from .drafts import Drafter, Drafts
from .errors import Error, PromptTooLong
from .llm import LLM
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from .params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from .pooling import EmbeddingOutput, EmbeddingRequestOutput, PoolingParams
from .prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Drafter",
    "Drafts",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Error",
    "Logprob",
    "PoolingParams",
    "PromptTooLong",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
