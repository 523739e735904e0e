"""fairseq's token budgets, for any DataLoader. Nothing here needs a job, or PyTorch."""

import ctypes as c
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import Budget, DsparamError, address, call, size_t, whole


def as_lengths(lengths: Any) -> NDArray[np.uint32]:
    given = np.asarray(lengths if hasattr(lengths, "__len__") else list(lengths))
    if given.ndim != 1 or given.dtype.kind not in "iuf":
        raise ValueError(f"lengths must be a list of numbers, not {given.dtype} of shape {given.shape}")
    with np.errstate(invalid="ignore"):
        converted = np.ascontiguousarray(given, np.uint32)
    for i in np.flatnonzero(converted != given)[:1]:
        raise ValueError(f"sample {i} has length {given[i]}, which is no whole number from 0 to {2**32 - 1}")
    return converted


def batch_by_size(
    lengths: Any,
    max_tokens: int | None,
    max_sentences: int | None = None,
    required_batch_size_multiple: int = 1,
) -> list[list[int]]:
    """Cuts the samples, in their order, into batches of which count x longest length is at most `max_tokens`.

    Unlike fairseq's, it never drops the last batch. A sample that is too long is a ValueError.
    """
    lengths = as_lengths(lengths)
    ends, count = np.zeros(len(lengths), np.uintp), size_t()
    budget = Budget(
        max_tokens=whole("max_tokens", max_tokens, 2**64),
        max_sentences=whole("max_sentences", max_sentences, 2**64),
        required_batch_size_multiple=whole(
            "required_batch_size_multiple", required_batch_size_multiple, 2**64
        ),
    )
    try:
        call(
            "dsp_batch_by_size",
            address(lengths.ctypes.data),
            size_t(len(lengths)),
            c.byref(budget),
            address(ends.ctypes.data),
            c.byref(count),
        )
    except DsparamError as error:
        raise ValueError(str(error)) from None
    stops = ends[: count.value].tolist()
    return [list(range(start, stop)) for start, stop in zip([0, *stops], stops, strict=False)]


class MaxTokensSampler:
    """A `batch_sampler` that puts samples of like length together, under a budget of tokens with padding.

    With `shuffle`, each pass has its own order of batches and of equal lengths; `set_epoch` chooses the pass.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int | None,
        max_sentences: int | None = None,
        required_batch_size_multiple: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self.lengths, self.shuffle, self.seed, self.epoch = as_lengths(lengths), shuffle, seed, 0
        if max_tokens:  # This names a sample that is too long by its index, which sorting would lose.
            batch_by_size(self.lengths, max_tokens)
        self._sorted_batches = batch_by_size(
            np.sort(self.lengths), max_tokens, max_sentences, required_batch_size_multiple
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._sorted_batches)

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        order = rng.permutation if self.shuffle else np.arange
        samples = order(len(self.lengths))
        samples = samples[np.argsort(self.lengths[samples], kind="stable")]
        for batch in order(len(self)):
            yield samples[self._sorted_batches[batch]].tolist()
