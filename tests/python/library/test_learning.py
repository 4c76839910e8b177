"""What reinforcement learning needs: exact scores, and new weights."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from expert_models import make_family, save
from forerun import LLM, Error, PromptTooLong, SamplingParams
from gguf_files import convert, write
from plain_eagle import Eagle
from safetensors.torch import load_file
from test_eagle import PROMPTS, target  # noqa: F401
from test_llm import answers, own_logprobs
from test_lora import Adapter, weights_of
from test_mtp import WithMtp
from tiny_models import copy_model, make_model

ROLLOUT = SamplingParams(temperature=0.8, top_p=0.95, seed=1, max_tokens=40, ignore_eos=True, logprobs=0)
SMALL = {"max_model_len": 64, "kv_cache_tokens": 1024}


def rollouts(llm):
    """With the counts that show what the drafter guessed."""
    outputs = llm.generate(PROMPTS, ROLLOUT) + llm.generate(PROMPTS, replace(ROLLOUT, temperature=0))
    return answers(outputs), [output.metrics.accepted for output in outputs]


def perturbed(model):
    torch.manual_seed(1)
    for values in model.parameters():
        values.data += 0.1 * values.data.std() * torch.randn_like(values)
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"quantization": "int4", "kv_cache_dtype": "int8", "prefill_chunk": 7}]
)
def test_scores_are_the_bits_that_generating_gave(target, device, settings):  # noqa: F811
    llm = LLM(target[0], draft="self", draft_tokens=9, device=device, **SMALL, **settings)
    outputs = llm.generate(PROMPTS, ROLLOUT)
    completions = [output.outputs[0].token_ids for output in outputs]
    expected = [own_logprobs(output.outputs[0]) for output in outputs]
    assert sum(output.metrics.accepted for output in outputs) > 20
    assert len(PROMPTS[1] + completions[1]) == llm.max_model_len > len(PROMPTS[0] + completions[0])
    assert llm.score(PROMPTS, completions) == expected
    assert llm.score(PROMPTS[1], torch.tensor(completions[1])) == expected[1:2]
    assert llm.score([PROMPTS[0]], [[]]) == [[]]

    [echo] = llm.generate(PROMPTS[0] + completions[0], SamplingParams(max_tokens=1, prompt_logprobs=2))
    first, *rest = echo.prompt_logprobs
    assert (
        first is None
        and [scores[token].logprob for token, scores in zip(completions[0], rest, strict=True)] == expected[0]
    )
    assert all({1, 2} <= {entry.rank for entry in scores.values()} for scores in rest)


def test_scores_are_those_of_transformers(target):  # noqa: F811
    folder, model, _ = target
    tokens = random.Random(0).choices(range(256), k=30)
    expected = model(torch.tensor([tokens])).logits[0, 4:-1].log_softmax(-1)[range(25), tokens[5:]]
    llm = LLM(folder, **SMALL)
    assert llm.score(tokens[:5], tokens[5:])[0] == pytest.approx(expected.tolist(), abs=0.05)
    with pytest.raises(PromptTooLong, match="65 tokens"):
        llm.score([1], [1] * 64)
    with pytest.raises(Error, match="must be token ids"):
        llm.score([1], "text")
    size = model.config.vocab_size
    with pytest.raises(Error, match=f"completion 1 has the token id {size}, .* 0 to {size - 1}"):
        llm.score([[1], [1]], [[size - 1], [2, size]])


@pytest.mark.parametrize(("tied", "quantization"), [(False, None), (True, "int8")])
def test_new_weights_answer_as_a_fresh_start(tmp_path, device, tied, quantization):
    model = make_model("qwen2", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "old")
    settings = {"draft": "self", "draft_tokens": 4, "quantization": quantization, "device": device, **SMALL}
    llm = LLM(tmp_path / "old", **settings)
    before = rollouts(llm)
    perturbed(model).save_pretrained(tmp_path / "new")
    llm.update_weights(model.to(device).state_dict())
    assert rollouts(llm) == rollouts(LLM(tmp_path / "new", **settings)) != before

    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T.bfloat16() * 2  # strided, and it needs a gradient
    llm.update_weights(pair for pair in model.named_parameters() if pair[1] is weight)
    model.save_pretrained(tmp_path / "last")
    assert rollouts(llm) == rollouts(LLM(tmp_path / "last", **settings))


@pytest.mark.parametrize("family", ["qwen3", "granite", "mixtral"])
def test_experts_may_come_as_transformers_holds_them(tmp_path, family):
    model = make_family(family)
    llm = LLM(save(model, tmp_path / "old"), draft=None, **SMALL)
    before = rollouts(llm)
    new = save(perturbed(model).bfloat16(), tmp_path / "new")
    llm.update_weights({"module._orig_mod." + name: each for name, each in model.state_dict().items()})
    assert rollouts(llm) == rollouts(LLM(new, draft=None, **SMALL)) != before


def test_an_overwritten_file_is_not_read_again(tiny, tmp_path):
    folder, new = copy_model(tiny, tmp_path), save(perturbed(make_model("llama")), tmp_path / "new")
    llm = LLM(folder, draft=None, **SMALL)
    before = rollouts(llm)
    shutil.copyfile(new / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(Error, match="model.safetensors has been overwritten"):
        llm.update_weights({"model.norm.weight": torch.ones(48)})
    assert rollouts(llm) == before
    llm.update_weights(weights_of(new))
    assert rollouts(llm) == rollouts(LLM(folder, draft=None, **SMALL))


def test_scoring_uses_up_no_seed(tiny):
    llm = LLM(tiny, seed=1, **SMALL)
    llm.score([1], [2])
    assert answers(llm.generate("a")) == answers(LLM(tiny, seed=1, **SMALL).generate("a"))


def test_a_new_drafter_drafts_as_in_a_fresh_start(target, tmp_path, device):  # noqa: F811
    folder, model, favourites = target
    old = Eagle().draw(model, favourites).save(tmp_path / "old", "speculators")
    new = Eagle().draw(model, favourites)
    for name, values in new.w.items():
        if name.endswith(("fc.weight", "o_proj.weight")):
            values.neg_()
    new = new.save(tmp_path / "new", "speculators")
    settings = {"draft_tokens": 6, "lookup": False, "device": device, **SMALL}
    llm = LLM(folder, draft=old, **settings)
    text, accepted = rollouts(llm)
    llm.update_weights(load_file(new / "model.safetensors"), drafter=True)
    after = rollouts(llm)
    assert after == rollouts(LLM(folder, draft=new, **settings))
    assert after[0] == text and after[1] != accepted and sum(after[1]) > 10


def test_an_mtp_layer_is_updated_with_its_model(tmp_path):
    model = WithMtp("mimo")
    model.save(tmp_path / "old")
    settings = {"draft_tokens": 3, "lookup": False, **SMALL}
    llm = LLM(tmp_path / "old", **settings)
    before = rollouts(llm)
    perturbed(model).save(tmp_path / "new")
    llm.update_weights(load_file(tmp_path / "new/model.safetensors"))
    after = rollouts(llm)
    assert after == rollouts(LLM(tmp_path / "new", **settings)) != before and sum(after[1]) > 10


def test_an_adapter_stays_on_top_of_new_weights(tiny, tmp_path):
    new = save(perturbed(make_model("llama")), tmp_path / "new")
    adapter = Adapter(weights_of(new)).add_to_layers()
    llm = LLM(tiny, lora=adapter.save(tmp_path / "adapter"), **SMALL)
    llm.update_weights(weights_of(new))
    shutil.copy(tiny / "tokenizer.json", new)
    assert rollouts(llm)[0] == rollouts(LLM(new, lora=tmp_path / "adapter", **SMALL))[0]
    assert rollouts(llm)[0] != rollouts(LLM(new, **SMALL))[0]


def test_a_gguf_file_takes_no_new_weights(tmp_path):
    model = make_model("llama")
    llm = LLM(write(tmp_path / "m.gguf", *convert(model, lambda _: "F16")), **SMALL)
    before = rollouts(llm)[0]
    with pytest.raises(Error, match="since it is a GGUF file"):
        llm.update_weights(perturbed(model).state_dict())
    assert rollouts(llm)[0] == before


def test_refused_weights_change_nothing(tiny):
    llm = LLM(tiny, **SMALL)
    before = rollouts(llm)[0]
    good = {"lm_head.weight": torch.zeros(263, 48)}
    for weights, message in [
        (good | {"model.nrom.weight": torch.ones(48)}, "no tensor model.nrom.weight"),
        (good | {"model.norm.weight": torch.ones(47)}, r"model.norm.weight has the shape \[47\]"),
        (good | {"model.norm.weight": torch.ones(48).double()}, "model.norm.weight has the type"),
        (good | {"model.norm.weight": torch.ones(48, device="meta")}, "has no data"),
        (good | {"model.norm.weight": [1.0] * 48}, "PyTorch tensors"),
        (torch.nn.Linear(1, 1), "state_dict"),
    ]:
        with pytest.raises(Error, match=message):
            llm.update_weights(weights)
    with pytest.raises(Error, match="no weights of its own"):
        llm.update_weights(good, drafter=True)
    stream = llm.stream(PROMPTS, ROLLOUT)
    with pytest.raises(Error, match="unfinished"):
        llm.update_weights(good)
    next(stream)
    del stream
    assert rollouts(llm)[0] == before

    with pytest.raises(Error, match="not finite"):
        llm.update_weights({"model.norm.weight": torch.full([48], torch.nan)})
    assert rollouts(llm)[0] == before
    llm.update_weights({"model.norm.weight": torch.full([48], 3e38)})  # the logits overflow
    failed = llm.generate("a")[0].outputs[0]
    assert failed.finish_reason == "error" and "not finite" in failed.error
