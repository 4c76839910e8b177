"""The real models that tests download. Run as a script, it fetches them ahead of time."""

from pathlib import Path

from huggingface_hub import hf_hub_download

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
MODEL_FILES = [*TOKENIZER_FILES, "generation_config.json", "config.json", "model.safetensors"]


def download(name, files=MODEL_FILES):
    """Gives their folder. They go by name, since mirrors of the hub may not list a model's files."""
    return [Path(hf_hub_download(name, file)) for file in files][0].parent


if __name__ == "__main__":
    for model in (GRANITE, "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"):
        download(model)
