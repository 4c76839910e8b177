import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build():
    """The folder with the command and the probes: build/, or $FORERUN_BUILD."""
    return Path(os.environ.get("FORERUN_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model, SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
