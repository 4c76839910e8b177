"""MTP layers and Gemma 4's assistants. The verifier hides their bugs, so these tests check drafts."""

import copy
import math

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import draw, edit_tensors, save
from family_models import GEMMA, make_recent, temper
from oracle import REFERENCE_DRAFT_LIMITS, check_drafts, in_bf16
from plain_mtp import DeepSeekV4Mtp, GlmMtp, NemotronMtp, Qwen4Mtp
from test_eagle import CHOICES, MIXED_REQUESTS, grown_trees
from tiny_models import SHAPE, VOCABULARY, copy_model, edit_json
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM


def at_random(module):
    for values in module.parameters():
        values.data.normal_(*((0, 1 / values.shape[-1] ** 0.5) if values.ndim > 1 else (1, 0.3)))
    return temper(draw(module).eval())


class QwenHead(torch.nn.Module):
    """Qwen3.5's MTP head, built from modules of `transformers`, which has no class for it."""

    def __init__(self, target):
        super().__init__()
        self.config, body = target.config, target.model
        self.target = [target]  # in a list, to keep it out of state_dict()
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[3])])
        self.fc = torch.nn.Linear(2 * self.config.hidden_size, self.config.hidden_size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, copy.deepcopy(body.norm))
        at_random(self)

    def save(self, folder):
        tensors = {"mtp." + name: values.bfloat16() for name, values in self.state_dict().items()}
        edit_tensors(save(self.target[0], folder), lambda own: own | tensors)
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        return "auto"

    def in_bf16(self):
        rounded = in_bf16(self)
        rounded.target = [in_bf16(self.target[0])]
        return rounded

    def start(self, text):
        return text, self.target[0].model(text[:, :-1]).last_hidden_state

    def step(self, text, states):
        body, rows = self.target[0].model, states.shape[1]
        joined = [self.pre_fc_norm_embedding(body.embed_tokens(text[:, 1:])), self.pre_fc_norm_hidden(states)]
        axes = [] if self.config.model_type == "qwen3_next" else [3]
        turns = body.rotary_emb(states, torch.arange(rows).expand(*axes, 1, rows))
        mask = torch.full((rows, rows), -1e9).triu(1)[None, None]
        last = self.norm(self.layers[0](self.fc(torch.cat(joined, -1)), turns, attention_mask=mask))[:, -1:]
        return self.target[0].lm_head(last)[0, 0], lambda token: (
            torch.cat([text, token], 1),
            torch.cat([states, last], 1),
        )


class Assistant:
    def __init__(self, target, **changes):
        self.target = target
        narrow = {"hidden_size": 20, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 264}
        own = {"layer_types": GEMMA["layer_types"][:2], "vocab_size_per_layer_input": 0}
        heads = {"attention_k_eq_v": target.config.attention_k_eq_v, "num_global_key_value_heads": 1}
        config = Gemma4AssistantConfig(
            text_config=SHAPE | GEMMA | narrow | own | heads, backbone_hidden_size=48, **changes
        )
        self.model = at_random(Gemma4AssistantForCausalLM(config))
        if config.use_ordered_embeddings:
            self.model.masked_embedding.token_ordering = torch.randperm(264)

    def save(self, folder):
        save(self.target, folder)
        return save(self.model, folder / "assistant")

    def in_bf16(self):
        rounded = copy.copy(self)
        rounded.target, rounded.model = in_bf16(self.target), in_bf16(self.model)
        return rounded

    def start(self, text):
        out = self.target.model(text[:, :-1], return_shared_kv_states=True, use_cache=False)
        window = GEMMA["sliding_window"]  # a cache in `transformers` would keep only this many keys
        seen = dict(out.shared_kv_states)
        seen["sliding_attention"] = tuple(part[:, :, -window:] for part in seen["sliding_attention"])
        return text[:, -1:], out.last_hidden_state[:, -1:], seen, torch.tensor([[text.shape[1] - 1]])

    def step(self, token, state, seen, position):
        joined = torch.cat([self.target.model.embed_tokens(token), state], -1)
        out = self.model(inputs_embeds=joined, position_ids=position, shared_kv_states=seen)
        logits = out.logits[0, 0]
        # Tokens outside the chosen clusters get a low logit in `transformers`, and none in Forerun.
        if self.model.config.use_ordered_embeddings:
            logits = logits.masked_fill(logits == logits.min(), -math.inf)
        return logits, lambda child: (child, out.last_hidden_state, seen, position)


DRAFTERS = {
    "qwen3-next": lambda: QwenHead(make_recent("qwen3-next", num_experts_per_tok=6)),
    "glm4-moe": lambda: GlmMtp("glm4-moe", num_experts_per_tok=12),
    "glm4-moe-lite": lambda: GlmMtp("glm4-moe-lite", num_experts_per_tok=12),
    "glm-moe-dsa": lambda: GlmMtp("glm-moe-dsa", num_experts_per_tok=12, index_topk=80),
    "nemotron": lambda: NemotronMtp("nemotron-latent", num_experts_per_tok=6),
    "qwen4": lambda: Qwen4Mtp("qwen4-experts", num_experts_per_tok=6, indexer_budget=80),
    "deepseek-v4": lambda: DeepSeekV4Mtp("deepseek-v4", num_experts_per_tok=8, index_topk=20),
    "mtp": lambda: QwenHead(make_recent("qwen3.5")),
    "assistant": lambda: Assistant(make_recent("gemma", vocab_size=264)),
    "mtp-experts": lambda: QwenHead(make_recent("qwen3.5-experts", num_experts_per_tok=6)),
    "assistant-clusters": lambda: Assistant(
        make_recent("gemma-shared", vocab_size=264, vocab_size_per_layer_input=264),
        use_ordered_embeddings=True,
        num_centroids=12,
        centroid_intermediate_top_k=5,
    ),
}


@pytest.mark.parametrize("name", few_sanitized(list(DRAFTERS)))
def test_draft_probabilities_at_every_depth(build, forerun, tmp_path, device, name):
    drafter = DRAFTERS[name]()
    named = drafter.save(tmp_path)
    for backend in (device, "reference"):
        trees = grown_trees(build, tmp_path, named, backend, CHOICES, "bf16")
        limits = REFERENCE_DRAFT_LIMITS if backend == "reference" else {"limit": 0.06}
        depths = check_drafts(drafter, drafter.in_bf16(), trees[::9], **limits)
        assert min(depths[1], depths[2], depths[3]) > 8

    few = [request | {"logit_bias": {"0": 9, "1": 9}} for request in MIXED_REQUESTS]
    plain = forerun.answers(tmp_path, MIXED_REQUESTS + few, "--device", device, "--draft", "none")
    flags = ["--draft", named, "--draft-tokens", 40, "--max-batch", 3, "--prefill-chunk", 5]
    answers = forerun.answers(tmp_path, MIXED_REQUESTS + few, "--device", device, *flags)
    assert outputs(answers) == outputs(plain) and accepted(answers) > 5


def test_a_tool_loop_prefills_only_new_tokens_and_drafts_alike(forerun, tmp_path, device):
    DRAFTERS["mtp"]().save(tmp_path)
    flags = ["--device", device, "--draft-tokens", 7, "--max-batch", 1]
    settings = {"max_tokens": 25, "ignore_eos": True, "seed": 1, "logit_bias": {"0": 7, "1": 7}}
    requests, cold, prompt = [], [], []
    for turn in range(4):
        requests.append(settings | {"prompt": [*prompt, *range(10, 16 + turn)]})
        cold += forerun.answers(tmp_path, requests[-1:], *flags)
        prompt = requests[-1]["prompt"] + cold[-1]["token_ids"]
    warm = forerun.answers(tmp_path, requests, *flags)
    assert [answer["stats"]["cached_tokens"] for answer in warm] == [0, 30, 62, 95]
    assert outputs(warm) == outputs(cold)
    assert [accepted([answer]) for answer in warm] == [accepted([answer]) for answer in cold]
    assert accepted(warm) > 10


def test_the_head_is_the_default_drafter(forerun, tmp_path):
    DRAFTERS["mtp"]().save(tmp_path)
    assert "drafter: mtp+lookup" in forerun("run", tmp_path, "--input", "-").stderr


def test_an_assistant_of_another_model_is_refused(forerun, tmp_path):
    assistant = DRAFTERS["assistant"]().save(tmp_path / "own")
    other = save(make_recent("gemma-shared", vocab_size=VOCABULARY), tmp_path / "other")
    assert "which the model lacks" in forerun.refusal("run", other, "--input", "-", "--draft", assistant)
    assert "name it in --draft" in forerun.refusal("run", assistant, "--input", "-")
    wider = copy_model(assistant, tmp_path, backbone_hidden_size=64)
    assert "backbone_hidden_size" in forerun.refusal(
        "run", tmp_path / "own", "--input", "-", "--draft", wider
    )
