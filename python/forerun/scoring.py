"""Scores a completion by running it as the end of a prompt."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import Error, PromptTooLong
from .outputs import RequestOutput
from .params import SamplingParams
from .prompts import Body


@dataclass
class Pair:
    prompt: list[int]
    completion: list[int]
    # A prompt must leave room for one output token, so a text that fills the context generates its last.
    fills_context: bool

    def body(self) -> Body:
        tokens = self.prompt + self.completion
        return {"prompt": tokens[:-1] if self.fills_context else tokens}

    def params(self) -> SamplingParams:
        bias = {self.completion[-1]: 100.0} if self.fills_context else None
        return SamplingParams(
            temperature=0, seed=0, max_tokens=1, logprobs=0, prompt_logprobs=0, logit_bias=bias
        )

    def logprobs(self, output: RequestOutput) -> list[float]:
        answer = output.outputs[0]
        if answer.error:
            raise Error(answer.error)
        scores = [*(output.prompt_logprobs or []), *(answer.logprobs or [])][len(self.prompt) :]
        logprobs = []
        for token, score in zip(self.completion, scores, strict=False):
            if score is None or token not in score:
                raise Error("a completion fills the context and ends all but impossibly; raise max_model_len")
            logprobs.append(score[token].logprob)
        return logprobs


def pair_up(
    prompts: Sequence[list[int]], completions: Sequence[Any], context: int, vocabulary: int
) -> list[Pair]:
    if len(prompts) != len(completions):
        raise Error(f"there are {len(prompts)} prompts and {len(completions)} completions; give one for each")
    pairs: list[Pair] = []
    for prompt, given in zip(prompts, completions, strict=True):
        try:
            completion = [operator.index(token) for token in given]
        except TypeError:
            raise Error(
                f"completion {len(pairs)} must be token ids, since text need not tokenize as it was generated"
            ) from None
        for token in completion:
            if not 0 <= token < vocabulary:
                raise Error(
                    f"completion {len(pairs)} has the token id {token}, "
                    f"but the model's ids are 0 to {vocabulary - 1}"
                )
        length = len(prompt) + len(completion)
        if length > context:
            raise PromptTooLong(
                f"prompt {len(pairs)} and its completion have {length} tokens; the context holds {context}"
            )
        pairs.append(Pair(prompt, completion, length == context))
    return pairs
