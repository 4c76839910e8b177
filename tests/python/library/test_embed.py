"""LLM.embed and LLM.rerank, with the command as the oracle, and the manual's examples."""

import re

import pytest
import torch
from conftest import ROOT
from forerun import LLM, Error, PoolingParams, PromptTooLong
from hub_models import MINILM
from pooling_models import save_bert, save_decoder
from served import Server
from test_pooling import TEXTS, embed, rerank


def test_embed(forerun, tmp_path, device):
    llm = LLM(save_bert(tmp_path), device=device)
    settings = {"dimensions": 9, "truncate_prompt_tokens": 30}
    expected = embed(forerun, tmp_path, TEXTS, "--device", device, **settings)
    outputs = llm.embed(TEXTS, pooling_params=PoolingParams(**settings))
    assert torch.equal(torch.tensor([each.outputs.embedding for each in outputs]), expected)
    [again] = llm.embed({"prompt_token_ids": outputs[-1].prompt_token_ids})
    assert again.outputs.embedding[:9] == outputs[-1].outputs.embedding and llm.embed([]) == []
    with pytest.raises(PromptTooLong, match="input 1: the input has 302 tokens"):
        llm.embed(["a", "a " * 300])
    assert len(llm.embed("a " * 300, truncate_prompt_tokens=-1)[0].prompt_token_ids) == llm.max_model_len
    with pytest.raises(Error, match=r"LLM\.embed"):
        llm.generate("a")


def test_rerank(forerun, tmp_path, device):
    llm = LLM(save_decoder(tmp_path), task="rerank", device=device)
    expected = rerank(
        forerun, tmp_path, "abc", TEXTS, "--task", "rerank", "--device", device, instruction="d"
    )
    assert torch.equal(torch.tensor(llm.rerank("abc", TEXTS, instruction="d")), expected)


def test_the_manuals_examples(forerun, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.DOTALL)
    with Server(forerun, MINILM) as server:
        for example in examples:
            exec(example.replace("http://127.0.0.1:8000", server.url), {})
    promised = re.findall(r"print\(.*  # (.*)", "".join(examples))
    assert capsys.readouterr().out.splitlines() == promised and len(promised) == 3
