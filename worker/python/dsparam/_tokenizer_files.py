"""The files that a tokenizer of transformers saves, in a form that versions 4.57 and 5 both load."""

import json
import tempfile
from pathlib import Path
from typing import Any

_CONFIG = "tokenizer_config.json"


def _respell(config: dict[str, Any]) -> dict[str, Any]:
    """Version 5 writes two settings in a way that version 4 fails on, and still reads the former ways."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config


def collect(tokenizer: Any) -> dict[str, bytes]:
    """Returns the content of each file by its name. A processor will do for the tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
    if _CONFIG in files:
        files[_CONFIG] = json.dumps(_respell(json.loads(files[_CONFIG])), indent=2).encode()
    return files
