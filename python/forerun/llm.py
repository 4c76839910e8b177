"""The synchronous interface."""

from __future__ import annotations

import itertools
import operator
import os
import random
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, SupportsIndex, Unpack

from .drafts import Drafter, call_drafter
from .errors import Error
from .outputs import RequestOutput
from .params import SamplingParams
from .pooling import EmbeddingOutput, EmbeddingRequestOutput, PoolingParams, pool, prepare_all
from .progress import Downloads, run_to_end, while_preparing
from .prompts import Body, ChatOptions, Conversation, Prompt, chat_bodies, listed, prompt_body, to_json
from .scoring import pair_up
from .submission import Request, Submission, keeping_torch_device, logger

if TYPE_CHECKING:
    from . import _core
    from .weights import Weights

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs a model from a folder or the Hugging Face hub.

    Any threads may call it at once, and their requests share rounds. An answer depends on neither the drafter
    nor the other requests. The arguments mean what the flags of `forerun run` do.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        task: str = "auto",
        draft: str | os.PathLike[str] | Drafter | None = "auto",
        draft_tokens: int | None = None,
        draft_window: int | None = None,
        draft_quantization: str | None = None,
        lookup: bool = True,
        tree: Sequence[Sequence[int]] | None = None,
        speculative_config: Mapping[str, object] | None = None,
        device: str = "auto",
        threads: int | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        lora: str | os.PathLike[str] | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        prefill_chunk: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        cpu_experts: int | None = None,
        cpu_layers: int | None = None,
        expert_cache_gib: float | None = None,
        enable_prefix_caching: bool = True,
        kv_host_gib: float | None = None,
        kv_dir: str | os.PathLike[str] | None = None,
        kv_dir_gib: float | None = None,
        language_model_only: bool = False,
        image_max_tokens: int | None = None,
        allowed_media_domains: Sequence[str] | None = None,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        decode_context_parallel_size: int = 1,
        data_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        revision: str | None = None,
        trust_remote_code: bool = False,
        enforce_eager: bool = False,
    ) -> None:
        """`draft` may be a Python function. `seed` derives a seed for each request that has none.

        With several ranks, start the program under mpirun. Only the first rank returns from here. The last
        two arguments are accepted for compatibility with vLLM, and ignored.
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "dtype", "seed")}
        from . import _core  # imported late, so that the trainer runs without it

        if str(dtype).removeprefix("torch.") not in ("auto", "bfloat16"):
            raise Error(f'dtype is {dtype!r}, but must be "auto" or "bfloat16"')
        if speculative_config is not None and (draft != "auto" or draft_tokens is not None):
            raise Error("speculative_config takes the place of draft and draft_tokens; give it or those")
        if revision is not None:
            options["model"] = f"{model}@{revision}"
        drafter = partial(call_drafter, draft) if callable(draft) else None
        options["draft"] = "auto" if drafter else "none" if draft is None else draft
        with keeping_torch_device():
            engine = _core.make_engine(to_json(options), drafter, logger.warning, Downloads())
        if engine is None:
            sys.exit(0)
        self._loaded = engine
        self._process = os.getpid()
        self._ids = itertools.count()
        self._seeds = None if seed is None else random.Random(seed)
        info = engine.describe()
        self._default_sampling = info["default_sampling"]
        self._vocabulary = info["vocabulary"]
        self.device: str = info["device"]
        self.hardware: str = info["hardware"]
        self.drafter: str = info["drafter"]
        self.max_model_len: int = info["max_model_len"]

    @property
    def _engine(self) -> _core.Engine:
        if os.getpid() != self._process:
            raise Error('an LLM does not survive a fork; make one in this process, or use "spawn"')
        return self._loaded

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that the model's generation_config.json recommends."""
        return SamplingParams(**self._default_sampling)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues each prompt. If one is refused, none runs."""
        return self._finish([prompt_body(prompt) for prompt in listed(prompts)], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers each conversation, through the model's chat template."""
        bodies = chat_bodies(messages, options)
        return self._finish(bodies, sampling_params, use_tqdm)

    def stream(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Like generate(), but yields outputs as they grow. Closing or dropping the stream cancels them."""
        requests = self._prepare([prompt_body(prompt) for prompt in listed(prompts)], sampling_params)
        return Submission(self._engine, requests).stream()

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Like chat(), but streams as stream() does."""
        bodies = chat_bodies(messages, options)
        return Submission(self._engine, self._prepare(bodies, sampling_params)).stream()

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        completions: Iterable[SupportsIndex] | Iterable[Iterable[SupportsIndex]],
        *,
        use_tqdm: bool = True,
    ) -> list[list[float]]:
        """The log-probability of each token id of each completion: bit for bit what generating it gave."""
        bodies = [prompt_body(prompt) for prompt in listed(prompts)]
        starts = self._prepare(bodies, SamplingParams(seed=0), use_tqdm)
        prompt_ids = [start.output.prompt_token_ids for start in starts]
        pairs = pair_up(prompt_ids, listed(completions), self.max_model_len, self._vocabulary)
        salted = [body | pair.body() for body, pair in zip(bodies, pairs, strict=True)]
        outputs = self._finish(salted, [pair.params() for pair in pairs], use_tqdm)
        return [pair.logprobs(output) for pair, output in zip(pairs, outputs, strict=True)]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Gives each prompt's vector. If one is refused, none runs."""
        settings = asdict(pooling_params or PoolingParams())
        if truncate_prompt_tokens is not None:
            settings["truncate_prompt_tokens"] = truncate_prompt_tokens
        given = [prompt_body(prompt) for prompt in listed(prompts)]
        if any(body.get("images") for body in given):
            raise Error("a prompt has images, but only text can be embedded")
        bodies = [settings | {"input": [body["prompt"]]} for body in given]
        requests = prepare_all(self._engine, bodies, use_tqdm)
        return [
            EmbeddingRequestOutput(str(next(self._ids)), EmbeddingOutput(vector), request.prompt_token_ids())
            for request, vector in zip(requests, pool(self._engine, requests, use_tqdm), strict=True)
        ]

    def rerank(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[float]:
        """Gives each document's score for the query, in the documents' order. Higher is more relevant."""
        shared = {
            "query": query,
            "instruction": instruction,
            "truncate_prompt_tokens": truncate_prompt_tokens,
        }
        bodies: list[Body] = [shared | {"documents": [document]} for document in listed(documents)]
        return [
            score for [score] in pool(self._engine, prepare_all(self._engine, bodies, use_tqdm), use_tqdm)
        ]

    def update_weights(self, weights: Weights, *, drafter: bool = False) -> None:
        """Replaces weights. Later outputs equal those of an engine started on files with these tensors.

        Give any subset of the model's or the drafter's tensors, on any device, named as in the files or
        in `transformers`. If one is refused, nothing changes. The prefix cache is emptied.
        """
        from .weights import on_host

        tensors = on_host(weights)
        with keeping_torch_device():
            self._engine.update_weights(tensors, drafter)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._engine.tokenize(text, add_special_tokens)

    def detokenize(self, token_ids: Iterable[SupportsIndex]) -> str:
        return self._engine.detokenize([operator.index(token) for token in token_ids])

    def _finish(self, bodies: list[Body], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        requests = self._prepare(bodies, params, use_tqdm)
        run_to_end(Submission(self._engine, requests), use_tqdm)
        return [request.output for request in requests]

    def _prepare(self, bodies: list[Body], params: Params, use_tqdm: bool = False) -> list[Request]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(bodies)
        if not isinstance(params, Sequence) or not all(isinstance(one, SamplingParams) for one in params):
            raise Error("sampling_params must be a SamplingParams, or a list with one for each prompt")
        if len(params) != len(bodies):
            raise Error(
                f"there are {len(bodies)} prompts and {len(params)} sampling_params; give one for each"
            )
        requests: list[Request] = []
        for body, own in while_preparing(list(zip(bodies, params, strict=True)), use_tqdm):
            if own.seed is None and self._seeds:
                own = replace(own, seed=self._seeds.getrandbits(62))
            try:
                prepared = self._engine.prepare(to_json(body | own.body()), own.prompt_logprobs is not None)
            except Error as error:
                if len(bodies) == 1:
                    raise
                raise type(error)(f"prompt {len(requests)}: {error}") from None
            text = self.detokenize(prepared.prompt_token_ids()) if "messages" in body else body["prompt"]
            name = str(next(self._ids))
            requests.append(
                Request(self._engine, prepared, own, name, text if isinstance(text, str) else None)
            )
        return requests
