"""A drafter's config.json, in the EAGLE-3 and DSpark dialects of `speculators`."""

from pathlib import Path

from .drafter import Drafter
from .dspark import DSparkShape
from .eagle import DEPTH_WEIGHTS, EagleShape
from .errors import TrainError
from .layers import default_aux_layers
from .prompts import Json
from .target import Target

LAYER_KEYS = {
    "width": "hidden_size",
    "inner_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "norm_eps": "rms_norm_eps",
}
EAGLE_FLAGS = ("norm_before_residual", "fc_norm", "norm_output")

# The only DSpark variant that can be trained. These are also the defaults in `speculators`.
DSPARK_VARIANT = {
    "sample_from_anchor": True,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def describe(drafter: Drafter, target: Target, command: str) -> Json:
    shape = drafter.shape
    if isinstance(shape, DSparkShape):
        architecture, family, layers, drafts = "DSparkDraftModel", "qwen3", shape.layers, shape.block_size
        own = DSPARK_VARIANT | {
            "aux_hidden_state_layer_ids": list(shape.aux_layers),
            "block_size": shape.block_size,
            "mask_token_id": shape.mask_token,
            "markov_rank": shape.markov_rank,
        }
    else:
        architecture, family, layers, drafts = "Eagle3DraftModel", "llama", 1, len(DEPTH_WEIGHTS)
        own = {
            "eagle_aux_hidden_state_layer_ids": list(shape.aux_layers),
            **{flag: getattr(shape, flag) for flag in EAGLE_FLAGS},
            "norm_before_fc": False,
        }
    return {
        "architectures": [architecture],
        "speculators_model_type": drafter.method,
        "speculators_config": {
            "algorithm": drafter.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": target.name, "architectures": target.config.architectures or []},
        },
        "transformer_layer_config": {
            "model_type": family,
            "num_hidden_layers": layers,
            **{key: getattr(shape, field) for field, key in LAYER_KEYS.items()},
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
            "rope_theta": shape.rope_theta,
            "max_position_embeddings": target.config.max_position_embeddings,
            "vocab_size": target.config.vocab_size,
            "tie_word_embeddings": False,
        },
        "draft_vocab_size": len(drafter.vocabulary),
        "target_hidden_size": shape.width,
        **own,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "forerun": {"format": 1, "target": target.fingerprint, "command": command},
    }


def read_shape(config: Json, target: Target, folder: Path) -> EagleShape | DSparkShape:
    method = config.get("speculators_model_type")
    if method not in ("eagle3", "dspark"):
        raise TrainError(f'{folder} is not a drafter with "speculators_model_type": "eagle3" or "dspark"')
    layer = config["transformer_layer_config"]
    layer = {"head_dim": layer["hidden_size"] // layer["num_attention_heads"]} | layer
    common = {field: layer[key] for field, key in LAYER_KEYS.items()}
    common["rope_theta"] = (layer.get("rope_parameters") or layer).get("rope_theta", 10_000.0)
    aux_layers = config.get("eagle_aux_hidden_state_layer_ids") or config.get("aux_hidden_state_layer_ids")
    common["aux_layers"] = tuple(aux_layers or default_aux_layers(target.config.num_hidden_layers))
    if method == "eagle3":
        return EagleShape(**common, **{flag: config.get(flag, False) for flag in EAGLE_FLAGS})

    for key, value in DSPARK_VARIANT.items():
        if config.get(key, value) != value:
            raise TrainError(f"the drafter in {folder} has {key} {config[key]}; only {value} can be trained")
    if "sliding_attention" in (layer.get("layer_types") or ()):
        raise TrainError(f"the drafter in {folder} has sliding layers; only full attention can be trained")
    if config.get("mask_token_id") not in range(layer["vocab_size"]):
        raise TrainError(f"the drafter in {folder} needs a mask_token_id below {layer['vocab_size']}")
    return DSparkShape(
        **common,
        mask_token=config["mask_token_id"],
        layers=layer["num_hidden_layers"],
        block_size=config.get("block_size", 8),
        markov_rank=config.get("markov_rank", 256),
    )
