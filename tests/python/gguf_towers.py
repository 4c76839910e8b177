"""Converts the small vision models to a GGUF model and its mmproj file."""

import json
import re
from unittest import mock

import numpy as np
import torch
import transformers
from expert_models import edit_tensors
from gguf_converter import convert_folder, stored_as
from gguf_families import convert_recent
from gguf_files import convert, interleaved, tokenizer_metadata, write
from safetensors.torch import save_file
from tiny_models import BOS, EOS, SHAPE, edit_json
from vision_models import COLOURS, VISION_FAMILIES, VOCABULARY, save_vision_model

PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
PROJECTORS |= {"mistral3": "pixtral"}  # the others are Qwen's
# Patterns and replacements, which apply one after the other to the names that `transformers` has in memory.
NAMES = [
    (r"^model\.\w+\.(encoder\.layers|transformer\.layers|blocks)\.", "v.blk."),
    (r"\.linear\.", "."),
    (r"(self_attn|attention)\.([qkv])_proj", r"attn_\2"),
    (r"self_attn\.([qk])_norm", r"attn_\1_norm"),
    (r"(self_attn|attention)\.o(ut)?_proj|attn\.proj", "attn_out"),
    (r"attn\.qkv", "attn_qkv"),
    (r"\.(layer_norm1|norm1|input_layernorm|attention_norm)", ".ln1"),
    (r"\.(layer_norm2|norm2|pre_feedforward_layernorm|ffn_norm)", ".ln2"),
    (r"post_attention_layernorm", "attn_post_norm"),
    (r"post_feedforward_layernorm", "ffn_post_norm"),
    (r"(mlp|feed_forward)\.(\w+)_proj", r"ffn_\2"),
    (r"mlp\.(linear_)?fc1", "ffn_up"),
    (r"mlp\.(linear_)?fc2", "ffn_down"),
    (r".*(patch_embedding|patch_embed\.proj|patch_conv|\.input_proj|patch_dense)", "v.patch_embd"),
    (r".*(position_embedding|pos_embed).*", "v.position_embd.weight"),
    (r".*(post_layernorm|\.merger\.norm)", "v.post_ln"),
    (r".*ln_pre", "v.pre_ln"),
    (r".*patch_ln", "v.patch_norm."),
    (r".*pos_norm", "v.patch_norm.3"),
    (r".*std_", "v.std_"),
    (r".*modality_projection\.proj", "mm.model.fc"),
    (r".*\.merger\.linear_fc1", "mm.0"),
    (r".*\.merger\.linear_fc2", "mm.2"),
    (r".*(mm_input_projection|embedding_projection).*", "mm.input_projection.weight"),
    (r".*mm_soft_emb_norm", "mm.soft_emb_norm"),
    (r".*projector\.norm", "mm.input_norm"),
    (r".*merging_layer", "mm.patch_merger"),
    (r".*projector\.linear_", "mm."),
]


def convert_text(model, scratch):
    text = torch.nn.Module()
    text.model, text.lm_head, text.config = model.get_decoder(), model.lm_head, model.config.text_config
    kind = text.config.model_type
    if kind == "gemma3_text":
        text.config.save_pretrained(scratch)
        save_file(dict(text.named_parameters()), scratch / "model.safetensors")
        metadata, tensors = convert_folder(scratch, "gemma3", "BF16")
        period = text.config.layer_types.index("full_attention") + 1
        return metadata | {"gemma3.attention.sliding_window_pattern": period}, tensors
    if kind.startswith(("gemma4", "qwen3_5")):
        metadata, tensors = convert_recent(text, lambda _: "BF16")
    else:
        metadata, tensors = convert(text, lambda _: "BF16")
    architecture = metadata["general.architecture"]
    if sections := text.config.rope_parameters.get("mrope_section"):
        metadata[f"{architecture}.rope.dimension_sections"] = [*sections, 0]
    if "vl" in architecture:
        metadata[f"{architecture}.n_deepstack_layers"] = len(model.model.visual.deepstack_merger_list)
    return metadata, tensors


def stored_forms(projector, vision, name, values):
    """The stored tensors, by name, for one of the tower's."""
    if projector == "qwen3vl_merger" and name == "v.patch_embd.weight":
        return {name: values[:, :, 0], name + ".1": values[:, :, 1]}
    if found := re.fullmatch(r".*deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", name):
        name = f"v.deepstack.{vision['deepstack_visual_indexes'][int(found[1])]}.{found[2]}"
    elif name == "mm.soft_emb_norm.weight":
        values = values + 1
    elif projector == "pixtral" and re.search(r"attn_[qk]\.", name):
        values = values[interleaved(len(values), vision["num_attention_heads"])]
    elif projector == "gemma4v" and name == "v.patch_embd.weight":
        values = values.reshape(len(values), vision["patch_size"], -1, 3).transpose(0, 3, 1, 2)
    elif projector == "gemma4uv" and name.startswith(("v.patch_embd.weight", "v.patch_norm.1")):
        values = values[..., np.arange(values.shape[-1]).reshape(-1, 3).T.flatten()]
    elif projector == "gemma4uv" and name == "v.position_embd.weight":
        values = values.swapaxes(0, 1)
    return {name: np.atleast_1d(values)}


def tower_keys(projector, config, pictures):
    vision, size = config["vision_config"], pictures.get("size", {})
    layers = vision.get("depth") or vision.get("num_hidden_layers", 0)
    keys = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": vision.get("image_size", 224),
        "patch_size": vision["patch_size"],
        "embedding_length": vision.get("hidden_size") or vision["mm_embed_dim"],
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": layers,
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads", 0),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": pictures.get("image_mean", [0.0] * 3),
        "image_std": pictures.get("image_std", [1.0] * 3),
        "projector.scale_factor": 2 if projector in ("idefics3", "gemma3") else None,
        "spatial_merge_size": config.get("spatial_merge_size") or vision.get("spatial_merge_size"),
    }
    if projector != "qwen3vl_merger":
        return keys | {"preproc_image_size": size.get("longest_edge")}
    deepstack = vision["deepstack_visual_indexes"] if "vl" in config["model_type"] else []
    keys["is_deepstack_layers"] = [layer in deepstack for layer in range(layers)]
    return keys | {"image_min_pixels": size["shortest_edge"], "image_max_pixels": size["longest_edge"]}


def convert_tower(model, pictures):
    """Returns the metadata, and the values by their stored names."""
    config, tensors = model.config.to_dict(), {}
    projector = PROJECTORS.get(config["model_type"], "qwen3vl_merger")
    for name, values in model.state_dict().items():
        if not re.match(r"lm_head|model\.(language|text)_model", name):
            for pattern, replacement in NAMES:
                name = re.sub(pattern, replacement, name)
            tensors |= stored_forms(projector, config["vision_config"], name, values.numpy())
    is_silu = config["vision_config"].get("hidden_act") == "silu"
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True}
    metadata["clip.use_silu" if is_silu else "clip.use_gelu"] = True
    if projector.startswith("gemma4"):
        metadata |= {"clip.vision.projector_type": projector, "clip.audio.projector_type": "gemma4a"}
        tensors |= dict.fromkeys(["a.blk.0.ln1.weight", "mm.a.input_projection.weight"], np.ones(4, "f"))
    else:
        metadata["clip.projector_type"] = projector
    if projector == "pixtral":
        tensors["v.token_embd.img_break"] = np.ones(config["text_config"]["hidden_size"], "f")
    keys = tower_keys(projector, config, pictures)
    return metadata | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors


def as_gguf_allows(family):
    """GGUF has the colours in fp32 and value heads of whole blocks. It stores no pad token for the model, and
    no attention scale for Gemma 3."""
    colours = {key: np.float32(own).tolist() for key, own in family.pictures.items() if key in COLOURS}
    text = {"qwen3_5": {"linear_value_head_dim": 32}, "gemma3": {"query_pre_attn_scalar": SHAPE["head_dim"]}}
    return family.changed(pictures=colours, text={"pad_token_id": 0} | text.get(family.model_type, {}))


class VisionTwins:
    """A vision model in a folder, and the same values for a GGUF model and its mmproj file."""

    def __init__(self, root, name):
        self.folder = root / "folder"
        self.folder.mkdir()
        with mock.patch.dict(VISION_FAMILIES, {name: as_gguf_allows(VISION_FAMILIES[name])}):
            save_vision_model(self.folder, name)
        # GGUF stores exp(A_log), from which only 0 comes back exactly.
        edit_tensors(self.folder, lambda own: own | {key: 0 * own[key] for key in own if "A_log" in key})
        # GGUF has no pre-tokenizer without a pattern.
        steps = self.read("tokenizer.json")["pre_tokenizer"]
        edit_json(self.folder / "tokenizer.json", pre_tokenizer=steps | {"use_regex": True})
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder, dtype=torch.float32)
        model.requires_grad_(False)
        self.metadata, self.tensors = convert_tower(model, self.read("preprocessor_config.json"))
        self.text_metadata, self.text_tensors = convert_text(model, root)
        ids = {"bos_token_id": BOS, "eos_token_id": EOS}
        self.text_metadata |= tokenizer_metadata(self.read("tokenizer.json"), "gpt-2", VOCABULARY, **ids)
        self.text_metadata["tokenizer.chat_template"] = self.read("tokenizer_config.json")["chat_template"]

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def write_model(self, path, metadata=()):
        path.parent.mkdir(exist_ok=True)
        return write(path, self.text_metadata | dict(metadata), self.text_tensors)

    def write_mmproj(self, path, metadata=(), tensors=(), kind="BF16"):
        """A tensor is an array, or a stored array and its type."""
        stored = {
            name: own if isinstance(own, tuple) else stored_as(kind, name, own)
            for name, own in (self.tensors | dict(tensors)).items()
        }
        return write(path, self.metadata | dict(metadata), stored)
