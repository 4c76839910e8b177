"""Small random vision models, pictures for them, and `transformers` as their oracle."""

import base64
import copy
import io
import json
import sys
from dataclasses import dataclass, field
from importlib import import_module
from unittest import mock

import numpy as np
import torch
import transformers
from family_models import GEMMA, QWEN, WINDOWS
from oracle import Bounds, absolute_errors, flat, in_bf16
from PIL import Image
from tiny_models import SHAPE, edit_json, load_tokenizer, save_tokenizer
from tokenizers import Tokenizer
from transformers.models.pixtral import image_processing_pil_pixtral

# Like the template that SmolVLM was published with, it drops a content that is a string.
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}IMAGE{% endif %}"
    "{% endfor %}<end>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
VOCABULARY = 280
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
# No width is a multiple of 32, except where Gemma 4's clamps demand it.
TOWER = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 40, "intermediate_size": 88}
TOWER |= {"patch_size": 8}


@dataclass
class Family:
    model_type: str
    processor: str  # the prefix of its classes' names in `transformers`
    tokens: dict  # the special tokens, by their names in the tokenizer
    text: dict
    vision: dict
    pictures: dict  # the image processor's settings
    outer: dict = field(default_factory=dict)
    processing: dict = field(default_factory=dict)  # the other settings of the processor
    written: str = "{image_token}"  # what the template writes for an image
    image_processor: str = ""  # if it has another prefix

    def changed(self, model_type=None, **changes):
        own = copy.deepcopy(self)
        own.model_type = model_type or own.model_type
        for name, values in changes.items():
            getattr(own, name).update(values)
        return own


SMOLVLM = Family(
    "idefics3",
    "Idefics3",
    {"image_token": "<image>", "fence": "<fake_token_around_image>", "global": "<global-img>"}
    | {f"cell_{row}_{col}": f"<row_{row}_col_{col}>" for row in (1, 2, 3) for col in (1, 2, 3)}
    | {"end": "<end_of_utterance>"},
    {"model_type": "llama"},
    TOWER | {"image_size": 48},
    COLOURS | {"size": {"longest_edge": 130}, "max_image_size": {"longest_edge": 48}, "resample": 1},
    {"scale_factor": 2, "pad_token_id": None},
    {"image_seq_len": 9},
)
QWEN_TOWER = {"depth": 3, "num_heads": 2, "hidden_size": 40, "intermediate_size": 88, "patch_size": 8}
QWEN_TOWER |= {"out_hidden_size": SHAPE["hidden_size"], "num_position_embeddings": 25}
MROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [3, 2, 1], "mrope_interleaved": True}
QWEN3_VL = Family(
    "qwen3_vl",
    "Qwen3VL",
    {"image_token": "<|image_pad|>", "start": "<|vision_start|>", "end": "<|vision_end|>"},
    {"num_hidden_layers": 3, "rope_parameters": MROPE},
    QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]},
    COLOURS | {"size": {"shortest_edge": 1024, "longest_edge": 12000}, "patch_size": 8},
    written="{start}{image_token}{end}",
    image_processor="Qwen2VL",
)
QWEN35_TEXT = QWEN | {"head_dim": 24, "rms_norm_eps": 1e-3}
QWEN35_TEXT |= {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
ALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 40}
GEMMA4 = Family(
    "gemma4",
    "Gemma4",
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    GEMMA | {"vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 3},
    TOWER | {"num_key_value_heads": 2, "head_dim": 20, "position_embedding_size": 256},
    {"patch_size": 8, "max_soft_tokens": 70},
)
GEMMA4_UNIFIED = GEMMA4.changed("gemma4_unified")
GEMMA4_UNIFIED.text = {key: value for key, value in GEMMA4.text.items() if "per_layer" not in key}
GEMMA4_UNIFIED.vision = {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80}
# Its own image processor needs torchvision. Gemma 4's gives the same, if a square counts as one patch.
GEMMA4_UNIFIED.pictures = {"patch_size": 12, "pooling_kernel_size": 1, "max_soft_tokens": 70}
MISTRAL3 = Family(
    "mistral3",
    "Pixtral",
    {"image_token": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
    {"model_type": "mistral", "sliding_window": None},
    TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 128},
    COLOURS | {"size": {"longest_edge": 120}},
    processing={"patch_size": 8, "spatial_merge_size": 2},
)
VISION_FAMILIES = {
    "smolvlm": SMOLVLM,
    "qwen3-vl": QWEN3_VL,
    "qwen3-vl-experts": QWEN3_VL.changed("qwen3_vl_moe", text=ALL_EXPERTS),
    "qwen3.5": QWEN3_VL.changed("qwen3_5", text=QWEN35_TEXT),
    "gemma3": Family(
        "gemma3",
        "Gemma3",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        WINDOWS | {"query_pre_attn_scalar": 40},
        TOWER | {"image_size": 96, "vision_use_head": False},
        COLOURS | {"size": {"height": 96, "width": 96}},
        {"mm_tokens_per_image": 36},
        {"image_seq_length": 36},
        "{boi_token}",
    ),
    "gemma4": GEMMA4.changed(text={"use_bidirectional_attention": "vision"}, vision={"standardize": True}),
    "gemma4-small": GEMMA4.changed(
        text={"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 10},
        vision={"use_clipped_linears": True, "head_dim": 32},
    ),
    "gemma4-unified": GEMMA4_UNIFIED,
    "mistral3": MISTRAL3,
    "mistral3-gelu": MISTRAL3.changed(
        vision={"hidden_act": "gelu"}, outer={"multimodal_projector_bias": True}
    ),
}


def save_vision_tokenizer(folder, family):
    """Two and three newlines are one token each, so that a marker's margin can merge with its neighbour."""
    save_tokenizer(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {token["content"]: token["id"] for token in stored["added_tokens"]}
    stored["model"]["vocab"] |= {"ĊĊ": 259, "ĊĊĊ": 260}
    stored["model"]["merges"] = [["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]
    stored["pre_tokenizer"]["use_regex"] = False
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.add_special_tokens(list(family.tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("IMAGE", family.written.format_map(family.tokens))
    named = {name: token for name, token in family.tokens.items() if name.endswith("_token")}
    edit_json(folder / "tokenizer_config.json", chat_template=template, pad_token="</s>", **named)
    return tokenizer


def randomise(model):
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # close enough to clamp some values
            values.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith("A_log"):
            values.uniform_(-5, 0)
        elif name.endswith("std_scale"):
            values.uniform_(0.5, 1.5)
        elif values.ndim > 1:
            inputs = values.shape[-1] if "experts" in name or "position" in name else values[0].numel()
            values.normal_(0, 1 if "pos" in name and "embed" in name else inputs**-0.5)
        else:
            values.add_(0.2 * torch.randn_like(values))
        if name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            values *= 0.25  # its scores have no scale
    return model


def save_vision_model(folder, name):
    family = VISION_FAMILIES[name]
    placeholder = save_vision_tokenizer(folder, family).token_to_id(family.tokens["image_token"])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    text = SHAPE | {"vocab_size": VOCABULARY, "max_position_embeddings": 1024} | family.text
    parts = copy.deepcopy({"text_config": text, "vision_config": family.vision} | family.outer)
    config = transformers.AutoConfig.for_model(family.model_type, **parts)
    config.image_token_id = placeholder
    randomise(transformers.AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family.pictures))
    return folder


def picture(seed, height=60, width=90):
    """Smooth patches of colour, which resizing does not average away."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def file_of(image, form="PNG"):
    file = io.BytesIO()
    image.save(file, form)
    return file.getvalue()


def url_of(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def turn(*parts, role="user"):
    """A message of texts, Pillow images and files' bytes."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def load_processor(folder, family):
    """The family's own processor, without those for video and audio, which need more packages."""
    prefix = family.image_processor or family.processor
    parts = {
        "image_processor": getattr(transformers, prefix + "ImageProcessorPil").from_pretrained(folder),
        "tokenizer": transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    }
    # Pixtral's processor imports a helper from the torchvision module, which the Pillow one has too.
    sys.modules.setdefault(
        "transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral
    )
    module = {"Qwen3VL": "qwen3_vl"}.get(family.processor, family.processor.lower())
    kind = getattr(
        import_module(f"transformers.models.{module}.processing_{module}"), family.processor + "Processor"
    )
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**dict.fromkeys(kind.get_attributes()) | parts, **family.processing)


class VisionOracle:
    def __init__(self, folder, name=None):
        """Without the `name` of a random model, the folder has a whole processor."""
        if name is None:
            self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        else:
            self.processor = load_processor(folder, VISION_FAMILIES[name])
            self.processor.chat_template = self.processor.tokenizer.chat_template
        self.exact = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.rounded = in_bf16(self.exact)

    def inputs(self, parts):
        """For one user message of texts and Pillow images."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")

    @torch.no_grad()
    def logprobs(self, model, inputs, answer):
        assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        tokens = torch.tensor(answer["token_ids"])
        own = {key: value for key, value in inputs.items() if key != "attention_mask"}
        for key in own.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            own[key] = torch.cat([own[key][0], tokens[:-1] * (key == "input_ids")])[None]
        if model.config.model_type == "gemma4_unified":
            # Its forward() widens the full-attention layers' masks too, unlike its generate() and Gemma 4.
            embedded = model.get_input_embeddings()(own["input_ids"])
            own["attention_mask"] = model.create_masks_for_generate(
                model.config, embedded, None, None, None, own["mm_token_type_ids"]
            )
        logits = model(**own).logits[0, -len(tokens) :]
        return logits.float().log_softmax(-1)[range(len(tokens)), tokens]

    def check(self, cases, answers):
        """Forerun's log-probabilities may be as far from fp32 as those of `transformers` in bf16."""
        inputs = [self.inputs(parts) for parts in cases]
        exact, rounded = (
            flat(self.logprobs(model, own, answer) for own, answer in zip(inputs, answers, strict=True))
            for model in (self.exact, self.rounded)
        )
        actual = flat(torch.tensor(answer["logprobs"]) for answer in answers)
        Bounds(absolute_errors(rounded, exact), limit=0.05).check(absolute_errors(actual, exact))


def request(folder, *messages, **changes):
    """The model must not sample a special token, since `transformers` might then look for another image."""
    bias = dict.fromkeys(load_tokenizer(folder).get_added_tokens_decoder(), -100)
    sampling = {"max_tokens": 24, "temperature": 1, "seed": 1, "ignore_eos": True, "logit_bias": bias}
    return {"messages": messages} | sampling | changes
