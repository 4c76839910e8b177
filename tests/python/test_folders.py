"""Model folders as they really come, and damaged ones."""

import math
import resource

import pytest
import torch
from command import few_sanitized, outputs
from safetensors.torch import load_file, save_file
from tiny_models import END_OF_TURN, EOS, copy_model, edit_json, load_tokenizer, make_model

REQUEST = {"prompt": "abc", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_end_tokens_come_from_all_three_files(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path, eos_token_id=[10, 11])
    edit_json(folder / "generation_config.json", eos_token_id=12)
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<end>"})
    tokens = [10, 11, 12, END_OF_TURN, EOS]
    requests = [{"prompt": "a", "max_tokens": 2, "logit_bias": {str(token): 100}} for token in tokens]
    assert [answer["finish_reason"] for answer in forerun.answers(folder, requests)] == ["stop"] * 4 + [
        "length"
    ]


def test_recommended_sampling_is_the_default(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    settings = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.5}
    edit_json(folder / "generation_config.json", do_sample=True, **settings)
    request = {"prompt": "a", "seed": 1, "max_tokens": 20}
    explicit, default = outputs(forerun.answers(tiny, [request | settings, request]))
    assert outputs(forerun.answers(folder, [request])) == [explicit] != [default]


def test_a_template_file_outranks_the_config_and_marks_are_skipped(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    (folder / "chat_template.jinja").write_text("[{{ messages[0].content }}]\n")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    [answer] = forerun.answers(folder, [{"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}])
    assert load_tokenizer(tiny).decode(answer["prompt_token_ids"]) == "[x]"


def test_configs_may_hold_what_only_python_writes(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(folder / name, limits=[-math.inf, math.inf], best_loss=math.nan, remark='" NaN')
        edit_json(folder / name, _name_or_path="/home/caf\udce9/m")
    assert outputs(forerun.answers(folder, [REQUEST])) == outputs(forerun.answers(tiny, [REQUEST]))
    edit_json(folder / "generation_config.json", repetition_penalty=math.inf)
    assert 'repetition_penalty is "Infinity"' in forerun.refusal("run", folder, "a")


def test_tied_embeddings(forerun, tiny, tmp_path):
    def run(change, tied):
        folder = edit_weights(copy_model(tiny, tmp_path, tie_word_embeddings=tied), change)
        return outputs(forerun.answers(folder, [REQUEST])), forerun(
            "run", folder, "a", "--max-tokens", 1
        ).stderr

    def duplicate(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()

    shared, _ = run(duplicate, tied=False)
    for change in (duplicate, lambda t: t.pop(HEAD), lambda t: t.update({HEAD: t.pop(EMBEDDING)})):
        answers, messages = run(change, tied=True)
        assert answers == shared and "note" not in messages
    answers, messages = run(lambda tensors: None, tied=True)
    assert answers == outputs(forerun.answers(tiny, [REQUEST])) != shared
    assert "lm_head.weight differs" in messages


def test_a_model_without_text_files_takes_token_ids(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    for path in [*folder.glob("tokenizer*"), folder / "generation_config.json"]:
        path.unlink()
    ids = REQUEST | {"prompt": [1, 2]}
    answer, text, chat = forerun.answers(
        folder, [ids, REQUEST, {"messages": [{"role": "user", "content": ""}]}]
    )
    assert answer["token_ids"] == forerun.answers(tiny, [ids])[0]["token_ids"]
    assert "tokenizer.json" in text["error"] and "no chat template" in chat["error"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"architectures": ["MambaForCausalLM"]},
            '"MambaForCausalLM" is not supported (',
        ),
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"rope_parameters": {"rope_type": "mrope2"}}, 'rope_type is "mrope2"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor is missing"),
        ({"rope_scaling": {"type": "llama3"}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"quantization_config": {}}, "quantised"),
        ({"hidden_size": "48"}, 'hidden_size is "48"'),
        ({"rms_norm_eps": math.nan}, 'rms_norm_eps is "NaN"'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"num_hidden_layers": 2**30}, "at most 1024"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, "have model.layers.1."),
        (
            {"intermediate_size": 71},
            "gate_proj.weight has the shape [70, 48], but config.json implies [71, 48]",
        ),
        ({"eos_token_id": "two"}, "eos_token_id"),
    ],
)
def test_a_config_that_does_not_fit(forerun, tiny, tmp_path, changes, cause):
    assert cause in forerun.refusal("run", copy_model(tiny, tmp_path, **changes), "a")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(HEAD), "lack lm_head.weight"),
        (lambda t: t.update({HEAD: t[HEAD].to(torch.int8)}), "stored as I8"),
        (lambda t: t[HEAD][5].fill_(float("nan")), "lm_head.weight holds values that are not finite"),
    ],
)
def test_weights_that_do_not_fit(forerun, tiny, tmp_path, device, change, cause):
    result = forerun("run", edit_weights(copy_model(tiny, tmp_path), change), "a", "--device", device)
    assert result.returncode == 1 and cause in result.stderr and result.stdout.strip() == ""


@pytest.mark.parametrize("quant", few_sanitized(["none", "int8", "int4", "fp8"]))
@pytest.mark.parametrize(
    ("name", "value"), [("model.layers.1.mlp.up_proj.weight", "nan"), ("model.norm.weight", "-inf")]
)
def test_weights_that_are_not_finite_are_refused(forerun, tiny, tmp_path, quant, name, value):
    folder = edit_weights(copy_model(tiny, tmp_path), lambda t: t[name].view(-1)[-3:-2].fill_(float(value)))
    assert name + " holds values that are not finite" in forerun.refusal(
        "run", folder, "a", "--quant", quant, "--device", "cpu"
    )


def test_a_request_whose_numbers_overflow_harms_no_other(forerun, tmp_path, device):
    make_model("qwen3", hidden_size=21, intermediate_size=19).bfloat16().save_pretrained(tmp_path)

    def make_token_9_overflow(tensors):
        """Only that token has a first element in the first layer, where a huge norm meets huge values."""
        tensors[EMBEDDING][:, 0], tensors[EMBEDDING][9, 0] = 0, 1
        tensors["model.layers.0.input_layernorm.weight"][0] = 1e30
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e30

    edit_weights(tmp_path, make_token_9_overflow)
    requests = [REQUEST | {"prompt": [token] * 20, "logit_bias": {"9": -100}} for token in (1, 9, 1)]
    before, damaged, after = forerun.answers(tmp_path, requests, "--device", device, "--max-batch", 1)
    assert "not finite" in damaged["error"] and len(before["token_ids"]) == 8
    assert outputs([after]) == outputs([before])


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(forerun, tiny, tmp_path, name):
    folder = copy_model(tiny, tmp_path)
    whole = (folder / name).read_bytes()
    for size in (0, 5, len(whole) // 2, len(whole) - 3):
        (folder / name).write_bytes(whole[:size])
        message = forerun.refusal("run", folder, "a")
        assert name in message and "json.exception" not in message


@pytest.mark.parametrize(
    "name",
    [
        "generation_config.json",
        "chat_template.jinja",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_a_broken_link_is_named(forerun, tiny, tmp_path, name):
    path = copy_model(tiny, tmp_path) / name
    path.unlink(missing_ok=True)
    path.symlink_to("../blobs/gone")
    assert f"{path} is a broken link to ../blobs/gone" in forerun.refusal("run", path.parent, "a")


@pytest.mark.parametrize(("added", "noted"), [(8, False), (500, True)])
def test_a_tokenizer_far_larger_than_the_model_gets_a_note(forerun, tiny, tmp_path, added, noted):
    folder = copy_model(tiny, tmp_path)
    tokenizer = load_tokenizer(folder)
    tokenizer.add_tokens([f"<extra{i}>" for i in range(added)])
    tokenizer.save(str(folder / "tokenizer.json"))
    result = forerun("run", folder, "a", "--max-tokens", 1)
    assert (result.returncode, "but the model has only 263" in result.stderr) == (0, noted)


def test_bad_recommended_sampling_is_refused_at_load(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    edit_json(folder / "generation_config.json", do_sample=True, top_p=2)
    assert "generation_config.json: top_p is 2" in forerun.refusal("run", folder, "--input", "-")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_git_lfs_pointer_is_named(forerun, tiny, tmp_path, name):
    folder = copy_model(tiny, tmp_path)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:aa\nsize 3\n")
    assert f"{name} is a Git LFS pointer" in forerun.refusal("run", folder, "a")


def test_an_empty_template_is_named(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path)
    (folder / "chat_template.jinja").write_text("\n")
    assert "the chat template is empty" in forerun.refusal("run", folder, "a")
    assert forerun("run", folder, "a", "--raw", "--max-tokens", 1).returncode == 0


def test_a_folder_that_is_no_model(forerun, tmp_path):
    assert "has no config.json" in forerun.refusal("run", tmp_path, "a")
    assert str(tmp_path / "absent") in forerun.refusal("run", tmp_path / "absent", "a")


def test_a_context_too_large_for_memory(forerun, tiny, tmp_path, device):
    folder = copy_model(tiny, tmp_path, max_position_embeddings=2**24)
    flags = ["--input", "-", "--device", device, "--max-model-len", 2**24, "--max-batch", 2**20]
    assert "not enough memory" in forerun.refusal("run", folder, *flags)
    assert "context has 256 tokens" in forerun.refusal("run", tiny, "a", "--max-model-len", 257)


@pytest.mark.full_size
def test_too_little_memory(forerun, smol):
    def limit(megabytes):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2)}

    command = ["run", smol, "Hi", "--device", "cpu", "--threads", 1, "--max-tokens", 2]
    assert "not enough memory: the weights take 269 MB" in forerun.refusal(*command, **limit(200))
    result = forerun(*command, **limit(430))
    assert result.returncode == 0 and "and not the model's 8192" in result.stderr


@pytest.mark.parametrize("temperature", [0, 1])
def test_suppressed_tokens_are_never_picked(forerun, tiny, tmp_path, temperature):
    folder = copy_model(tiny, tmp_path)
    request = REQUEST | {"max_tokens": 40, "temperature": temperature, "seed": 1}
    banned = sorted(set(forerun.answers(folder, [request])[0]["token_ids"]))
    edit_json(folder / "generation_config.json", suppress_tokens=banned)
    requests = [request, request | {"logit_bias": {str(banned[0]): 100}}]
    for answer in forerun.answers(folder, requests, "--draft", "self", "--draft-tokens", 4):
        assert len(answer["token_ids"]) == 40 and not set(answer["token_ids"]) & set(banned)
