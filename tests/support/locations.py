"""Where the tests find the programs under test, real models and the shared corpus."""

import functools
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TINE_BUILD", ROOT / "build")).resolve()
CORPUS = ROOT.parent / "shared" / "corpus"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="../shared/corpus is not here")


@functools.cache
def download(name, weights=True):
    """The folder of a real model, fetched into the Hugging Face cache if it is not there."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"]
    files += ["modules.json", "*sentence_*.json", "?_*/config.json"]
    files += ["model.safetensors"] if weights else []
    return Path(snapshot_download(name, allow_patterns=files))
