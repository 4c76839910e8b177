"""The target model: its files, its config and its frozen forward pass."""

import hashlib
import json
import re
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from .errors import TrainError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
HUB_FILES = [
    "*config.json",
    "tokenizer.json",
    "tiktoken.model",
    "chat_template.jinja",
    "model*.safetensors",
    "*.index.json",
]


def is_gguf(name: str) -> bool:
    path = Path(name)
    if path.is_dir():
        return any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    return name.endswith(".gguf") or ":" in name


def check_digests(snapshot: Path) -> None:
    """huggingface_hub checks only sizes, so check each blob against its name: a SHA-256 or git's SHA-1."""
    for file in snapshot.iterdir():
        blob = file.resolve()
        if not blob.is_file() or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
            continue
        is_large = len(blob.name) == 64
        start = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % blob.stat().st_size)
        with blob.open("rb") as stream:
            digest = hashlib.file_digest(stream, start.copy).hexdigest()
        if digest != blob.name:
            blob.unlink()
            file.unlink(missing_ok=True)
            raise TrainError(f"{file.name} arrived damaged, and is deleted from the cache; run this again")


def find_folder(name: str) -> Path:
    """`name` is a folder, or a hub id with an optional @revision."""
    if is_gguf(name):
        raise TrainError(
            f"{name} is in GGUF, which the trainer cannot read; name the model's safetensors, "
            "whose drafter then also serves its GGUF files"
        )
    if Path(name).is_dir():
        folder = Path(name)
    else:
        repository, _, revision = name.partition("@")
        try:
            folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=HUB_FILES))
        except (OSError, ValueError) as error:
            reason = str(error).strip().split("\n")[0]
            raise TrainError(f"'{name}' is neither a folder nor a model on the hub: {reason}") from error
        check_digests(folder)
    if not (folder / "config.json").is_file():
        raise TrainError(f"{folder} has no config.json; give the folder that holds it and the weights")
    return folder


def fingerprint(folder: Path) -> str:
    """FNV-1a of the final norm's weights as little-endian float32, which tells fine-tunes apart."""
    name, index = "model.norm.weight", folder / "model.safetensors.index.json"
    try:
        file = json.loads(index.read_text())["weight_map"][name] if index.exists() else "model.safetensors"
        with safe_open(folder / file, "pt") as tensors:
            weights = tensors.get_tensor(name)
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise TrainError(f"cannot read {name} from the safetensors in {folder}: {error}") from error
    state = 0xCBF29CE484222325
    for byte in weights.float().numpy().astype("<f4").tobytes():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return f"{state:016x}"


class Target:
    """The target's folder, config and fingerprint. It loads no weights: the engine needs that memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = find_folder(name)
        try:
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except ValueError as error:
            raise TrainError(f"{self.folder}/config.json is not of a {', '.join(FAMILIES)} model") from error
        if self.config.model_type not in FAMILIES:
            raise TrainError(f"{name} is a {self.config.model_type}; supported are {', '.join(FAMILIES)}")
        if getattr(self.config, "quantization_config", None):
            raise TrainError(f"{name} is quantised; train for its original, and use that with --draft")
        self.fingerprint = fingerprint(self.folder)


class Teacher:
    """The target's weights, frozen, giving the states that a drafter reads and imitates."""

    def __init__(self, target: Target, aux_layers: tuple[int, ...], device: torch.device, dtype: torch.dtype):
        logging.disable_progress_bar()
        model: nn.Module = AutoModelForCausalLM.from_pretrained(target.folder, dtype=dtype)
        model.to(device).eval().requires_grad_(False)
        self.body = model.get_submodule("model")
        self.embedding = self.body.get_parameter("embed_tokens.weight")
        self.head = model.get_parameter("lm_head.weight")
        self.final_norm = self.body.get_parameter("norm.weight")

        # PyTorch's RMSNorm is one kernel, where that of transformers is eight.
        for name, module in list(self.body.named_modules()):
            if type(module).__name__.endswith("RMSNorm"):
                weight = module.get_parameter("weight")
                fused = nn.RMSNorm(len(weight), target.config.rms_norm_eps)
                fused.weight = weight
                self.body.set_submodule(name, fused)

        # Aux layer k gives the residual stream after k layers: the input of layer k, or of the final norm.
        self.aux_states: list[Tensor] = []
        for k in aux_layers:
            reader = f"layers.{k}" if k < target.config.num_hidden_layers else "norm"
            self.body.get_submodule(reader).register_forward_pre_hook(
                lambda _, inputs: self.aux_states.append(inputs[0][:, :-1])
            )

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
        """The aux hidden states and the head's input, each [conversations, columns, width]."""
        self.aux_states = []
        final: Tensor = self.body(input_ids=tokens, use_cache=False).last_hidden_state
        return self.aux_states, final[:, 1:]
