"""What the job needs to know of Hugging Face's data: lengths, targets, and a worker's split of a stream."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .._loader import Collate, unchanged
from .._sharding import FirstData
from .._worker import log
from ..engine import Engine
from . import _private

IGNORED_LABEL = -100
_PEEKED = 4


def _config_has(model: nn.Module, key: str) -> bool:
    return bool(getattr(getattr(model, "config", None), key, None))


def balances_experts(model: nn.Module) -> bool:
    """Whether the loss has a term for the load on a mixture's experts, which couples a batch's samples."""
    return _config_has(model, "output_router_logits")


def shifts_labels(model: Any, smoothed: bool) -> bool:
    """Whether the loss pairs each position with the next one's label, so that the first is no target."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # This unwraps peft.
    if _config_has(model, "is_encoder_decoder"):
        return False
    if _config_has(model, "decoder_layers") and not smoothed:  # BART-like decoders do not shift.
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    return not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()) or getattr(
        model, "loss_type", None
    ) in ("ForCausalLM", "ForConditionalGeneration")


class LengthReader:
    """Measures samples. As in fairseq, a pair of sentences is as long as the longer one."""

    def __init__(self, model: nn.Module, column: str) -> None:
        self._keys = ("input_ids", "labels") if _config_has(model, "is_encoder_decoder") else ("input_ids",)
        self._column = column

    def can_measure(self, sample: Any) -> bool:
        return isinstance(sample, Mapping) and (self._column in sample or "input_ids" in sample)

    def length(self, sample: Any) -> int:
        if not self.can_measure(sample):
            return 1
        if self._column in sample:
            return int(sample[self._column])
        return max(1, *(len(sample[key]) for key in self._keys if key in sample))

    def lengths(self, dataset: Any) -> Any:
        if self._column in getattr(dataset, "column_names", ()):
            return np.fromiter(dataset[self._column], np.uint32)
        if not self.can_measure(dataset[0]):  # This avoids decoding every image.
            return np.ones(len(dataset), np.uint32)
        return np.fromiter((self.length(dataset[i]) for i in range(len(dataset))), np.uint32)


def can_shard(dataset: Any, count: int) -> bool:
    """Whether it is a stream of the `datasets` library with a shard for each of that many workers."""
    return (
        count > 1
        and hasattr(dataset, "shard")
        and getattr(dataset, "num_shards", 0) >= count
        and not _private.counts_samples(dataset)
    )


class StreamSplit:
    """One worker's part of an iterable data set, pass after pass, in micro-batches that fit the caps. That is
    some of its shards if it has enough, and otherwise every `count`th sample.

    Its state_dict() has the split's number too, since a resumed job numbers its workers as they arrive.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        reader: LengthReader,
        *,
        number: int,
        count: int,
        max_samples: float,
        max_tokens: float,
        loader_options: Mapping[str, Any],
    ) -> None:
        if number >= count:
            raise ValueError(f"the iterable data set is shared among {count} workers, who are all here")
        self._loader_options, self._by_shard = loader_options, can_shard(dataset, count)
        self._dataset, self._collate, self._reader = dataset, collate, reader
        self._number, self._count = number, count
        self._max_samples, self._max_tokens = max_samples, max_tokens
        self._passes = self._taken = 0
        self._first_pass: Iterator[Any] | None = None

    def _begin_pass(self) -> Iterator[Any]:
        begun, self._first_pass = self._first_pass, None
        if begun and self._passes == 0:
            return begun
        dataset = self._dataset.shard(self._count, self._number) if self._by_shard else self._dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self._passes)
        return iter(DataLoader(dataset, batch_size=None, collate_fn=unchanged, **self._loader_options))

    def _peek(self) -> list[Any]:
        """Returns the data set's first few samples, of any part. The first pass still has them."""
        if self._by_shard:
            return list(itertools.islice(self._dataset, _PEEKED))
        samples = self._begin_pass()
        first = list(itertools.islice(samples, _PEEKED))
        self._first_pass = itertools.chain(first, samples)
        return first

    @contextlib.contextmanager
    def comparing(self, engine: Engine) -> Iterator[None]:
        """Around the worker's joining."""
        first = FirstData(engine._worker, self._peek() if self._count > 1 else None)
        yield
        if first.is_as_first_workers() is False and engine.global_steps == 0:
            log.warning(
                "dsparam: warning: the iterable data set begins with other samples here than on the first "
                "worker. Each worker takes its own part, so unless they differ only by augmentation, some "
                "are repeated and others never seen. Give all workers the same order, not split by rank"
            )

    def state_dict(self) -> tuple[int, ...]:
        return self._number, self._passes, self._taken, self._by_shard

    def load_state_dict(self, state: tuple[int, ...]) -> None:
        """A job from before there were shards goes on without them."""
        self._number, self._passes, self._taken = state[:3]
        self._by_shard = any(state[3:])

    def __iter__(self) -> Iterator[tuple[Any, list[int]]]:
        """Yields collated micro-batches, each with its samples' lengths."""
        while True:
            first, stride = (
                (self._taken, 1)
                if self._by_shard
                else (self._number + self._taken * self._count, self._count)
            )
            for samples, lengths in self._cut(itertools.islice(self._begin_pass(), first, None, stride)):
                self._taken += len(samples)
                yield self._collate(samples), lengths
            if self._taken == 0:
                return
            self._passes, self._taken = self._passes + 1, 0

    def _cut(self, source: Iterator[Any]) -> Iterator[tuple[list[Any], list[int]]]:
        samples: list[Any] = []
        lengths: list[int] = []
        for sample in source:
            if self._max_tokens < np.inf and not self._reader.can_measure(sample):
                raise ValueError("max_tokens_per_batch needs samples with input_ids or a length column")
            length = self._reader.length(sample)
            if length > self._max_tokens:
                raise ValueError(
                    f"a sample of {length} tokens is past max_tokens_per_batch, {self._max_tokens}"
                )
            if (len(samples) + 1) * max([length, *lengths]) > self._max_tokens:
                yield samples, lengths
                samples, lengths = [], []
            samples.append(sample)
            lengths.append(length)
            if len(samples) == self._max_samples:
                yield samples, lengths
                samples, lengths = [], []
        if samples:
            yield samples, lengths
