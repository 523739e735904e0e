"""Turns records into samples of token ids, with labels where a prompt is to be left out of the loss."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ._log import InputError
from ._records import column_name

NO_LABEL = -100


class Sample(NamedTuple):
    ids: list[int]
    labels: list[int]

    @property
    def targets(self) -> int:
        """The first label is never predicted."""
        return len(self.labels[1:]) - self.labels[1:].count(NO_LABEL)


_EMPTY = Sample([], [])


def _text_of(value: Any, name: str) -> str:
    """Table writers put null or NaN for what is missing."""
    if value is None or value != value:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{name!r} is not text, but {value!r:.40}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name!r} has half of a surrogate pair, which is no character") from None
    return value


def _messages_of(value: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # A cell of CSV holds them as JSON.
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise InputError(f"{name!r} is bad JSON: {error}") from None
    messages = value or []
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages
    ):
        raise InputError(f'{name!r} is not a list of objects with a "role" and a "content"')
    return [message | {"content": _text_of(message["content"], "content")} for message in messages]


class Encoder:
    """`field` and `prompt_field` are the command line's. `kinds` gets what each record was read as."""

    def __init__(self, tokenizer: Any, field: str | None, prompt_field: str | None) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        self._field = column_name(field) if field else None
        self._prompt_field = column_name(prompt_field) if prompt_field else None
        self._adds_end = tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
        self.kinds: set[str] = set()

    @staticmethod
    def columns(field: str | None) -> set[str]:
        """A record needs one of these."""
        return {column_name(field)} if field else {"text", "messages", "completion", "input_ids"}

    def encode(self, record: dict[str, Any]) -> Sample:
        """An empty record gives a sample with no targets."""
        fields = {column_name(name): value for name, value in record.items()}
        field = self._field or self._choose(fields)
        prompt_field = self._prompt_field or ("prompt" if not self._field and field == "completion" else None)
        if missing := [name for name in (field, prompt_field) if name and name not in fields]:
            raise InputError(
                f"there is no {missing[0]!r} among {', '.join(map(repr, record)) or 'no fields'}; name the "
                "text's with --field, and any prompt's with --prompt-field"
            )
        value = fields[field]
        if prompt_field:
            self.kinds.add(f"{field!r} after a masked {prompt_field!r}")
            return self._completion(fields[prompt_field], prompt_field, value, field)
        if field == "input_ids":
            self.kinds.add("token ids")
            return self._ids(fields)
        if field == "messages" or isinstance(value, list):
            self.kinds.add(f"the assistant's turns in {field!r}")
            return self._chat(_messages_of(value, field), 0)
        self.kinds.add(f"the text in {field!r}")
        text = _text_of(value, field)
        return self._ended(self._parts([(text, True)], True)) if text.strip() else _EMPTY

    @staticmethod
    def _choose(fields: dict[str, Any]) -> str:
        """A table with records of several kinds has null in the others' columns."""
        names = ["messages", *(["completion"] if "prompt" in fields else []), "text", "input_ids"]
        present = [name for name in names if name in fields]
        return next((name for name in present if fields[name]), present[0] if present else "text")

    def _tokens(self, text: str, special: bool) -> list[int]:
        """With `special`, it has any token that begins a sample. Some tokenizers would also end it."""
        ids = list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))
        return ids[:-1] if special and self._adds_end else ids

    def _parts(self, parts: Iterable[tuple[str, bool]], special: bool) -> Sample:
        """Each part is a text, and whether it is learnt. They are tokenized as one text, unless a token would
        then span two: when the model generates, its prompt is tokenized without what follows."""
        sample, whole = Sample([], []), ""
        for text, learnt in parts:
            joint = self._tokens(whole + text, special)
            extends = joint[: len(sample.ids)] == sample.ids
            ids = joint[len(sample.ids) :] if extends else self._tokens(text, False)
            sample.ids.extend(ids)
            sample.labels.extend(ids if learnt else [NO_LABEL] * len(ids))
            whole += text
        return sample

    def _ended(self, sample: Sample) -> Sample:
        """A model learns to stop only if its samples end with the token for that."""
        end = self._tokenizer.eos_token_id
        is_ended = end is None or sample.ids[-1:] == [end]
        return sample if is_ended else Sample([*sample.ids, end], [*sample.labels, end])

    def _completion(self, prompt: Any, prompt_name: str, completion: Any, name: str) -> Sample:
        if isinstance(prompt, list):
            before = _messages_of(prompt, prompt_name)
            is_text = isinstance(completion, str)
            after = [{"role": "assistant", "content": completion}] if is_text else completion
            return self._chat(before + _messages_of(after, name), len(before))
        if not (text := _text_of(completion, name)).strip():
            return _EMPTY
        return self._ended(self._parts([(_text_of(prompt, prompt_name), False), (text, True)], True))

    def _render(self, messages: list[dict[str, Any]], prompts: bool) -> str:
        from jinja2 import TemplateError

        if not self._tokenizer.chat_template:
            raise InputError(
                "this is a chat, but the tokenizer has no chat template; add --chat-template plain, which "
                'writes "user: ..." and "assistant: ...", or --chat-template FILE for one in Jinja'
            )
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompts)
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template fails on this chat: {error}") from None

    def _chat(self, messages: list[dict[str, Any]], first_learnt: int) -> Sample:
        """An assistant's turn is what the template adds for it after its generation prompt."""
        parts, done = [], ""
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index < max(first_learnt, 1):
                continue
            for text, learnt in [
                (self._render(messages[:index], True), False),
                (self._render(messages[: index + 1], False), True),
            ]:
                if not text.startswith(done):
                    raise InputError(
                        "the chat template rewrites earlier turns, so the assistant's cannot be told from "
                        "the rest; give another with --chat-template"
                    )
                parts.append((text[len(done) :], learnt))
                done = text
        return self._parts(parts, False)

    def _ids(self, fields: dict[str, Any]) -> Sample:
        ids = fields["input_ids"] or []
        labels, mask = fields.get("labels") or ids, fields.get("attention_mask") or [1] * len(ids)
        for name, values in [("input_ids", ids), ("labels", labels), ("attention_mask", mask)]:
            if not isinstance(values, list) or len(values) != len(ids):
                raise InputError(f"{name!r} is not a list with an item for each token")
            for value in set(values) if all(isinstance(value, int) for value in values) else [None]:
                if value is None:
                    raise InputError(f"{name!r} has something other than whole numbers")
                if not 0 <= value < self._size and (name, value) != ("labels", NO_LABEL):
                    raise InputError(
                        f"it has the id {value}, but the tokenizer has {self._size} tokens; give --tokenizer "
                        "the one that made the ids, which for nanoGPT is openai-community/gpt2"
                    )
        kept = [index for index, is_token in enumerate(mask) if is_token]
        return Sample([ids[index] for index in kept], [labels[index] for index in kept])


def pack(samples: Iterable[Sample], length: int) -> Iterator[Sample]:
    """Lays the samples end to end, and cuts blocks that overlap by one token, so that no target is lost."""
    ids: list[int] = []
    labels: list[int] = []
    for sample in samples:
        ids += sample.ids
        labels += sample.labels
        start = 0
        while len(ids) - start >= length:
            yield Sample(ids[start : start + length], labels[start : start + length])
            start += length - 1
        del ids[:start], labels[:start]
    yield Sample(ids, labels)
