import re
from collections.abc import Iterator
from contextlib import contextmanager

_ARGUMENTS = {
    "--chat-template": "chat_template",
    "--device": "device",
    "--dp": "data_parallel_size",
    "--draft": "draft",
    "--draft-quant": "draft_quantization",
    "--draft-tokens": "draft_tokens",
    "--draft-window": "draft_window",
    "--gpu-memory-utilization": "gpu_memory_utilization",
    "--kv-cache-dtype": "kv_cache_dtype",
    "--kv-cache-tokens": "kv_cache_tokens",
    "--lora": "lora",
    "--max-batch": "max_num_seqs",
    "--max-model-len": "max_model_len",
    "--no-lookup": "lookup=False",
    "--prefill-chunk": "prefill_chunk",
    "--quant": "quantization",
    "--threads": "threads",
    "--tp": "tensor_parallel_size",
}


class Error(ValueError):
    """Bad input, or a machine that cannot do what was asked. The message names the cause and the fix."""


class PromptTooLong(Error):
    """A prompt leaves no room in the context for an answer."""


@contextmanager
def naming_arguments(prefix: str = "") -> Iterator[None]:
    """The engine's errors name the command's flags, in whose place this puts the arguments of LLM."""
    try:
        yield
    except Error as error:
        message = re.sub(r"(?<![^\s(])--[a-z-]+", lambda flag: _ARGUMENTS.get(flag[0], flag[0]), str(error))
        raise type(error)(prefix + message) from None
