"""Loads the tokenizer that the command line names."""

from pathlib import Path
from typing import Any

from ._log import InputError

BYTES = "bytes"

# The generation prompt ends before the space, which most tokenizers join to the next word.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] + ': ' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' and eos_token else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _of_bytes() -> Any:
    """A byte-level tokenizer writes a byte as the Latin-1 character of that number, if it is a visible one.
    The others take the characters from 256 on."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (character for character in alphabet if ord(character) >= 256)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )


def _of_model(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--tokenizer: {name} is not '{BYTES}', and no tokenizer could be loaded from a folder or a "
            f"model on the Hugging Face Hub of that name: {cause}"
        ) from None
    # From a folder that has only a config.json, transformers 5 makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"--tokenizer: {name} has no tokenizer's files; name the model that it came from")
    return tokenizer


def load(name: str, chat_template: str | None) -> Any:
    if chat_template not in (None, "plain") and not Path(str(chat_template)).is_file():
        raise InputError(f"--chat-template takes 'plain' or a Jinja file, and there is no {chat_template}")
    tokenizer = _of_bytes() if name == BYTES else _of_model(name)
    if chat_template:
        is_plain = chat_template == "plain"
        tokenizer.chat_template = _PLAIN_TEMPLATE if is_plain else Path(chat_template).read_text("utf-8-sig")
    return tokenizer
