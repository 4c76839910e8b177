"""Decodes with a drafter of its own: python own_drafter.py MODEL PROMPT"""

import sys
from itertools import pairwise

from forerun import LLM, SamplingParams


def repeat_pairs(text: list[int], max_drafts: int) -> list[int]:
    """Guesses that each token is followed by what followed it last time."""
    following = dict(pairwise(text))
    chain = [text[-1]]
    while len(chain) <= max_drafts and chain[-1] in following:
        chain.append(following[chain[-1]])
    return chain[1:]


model, prompt = sys.argv[1:]
llm = LLM(model, draft=repeat_pairs)
[output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=64))
print(output.outputs[0].text)
print(output.metrics.accepted, "drafts were accepted", file=sys.stderr)
