"""The watch on tensors that are too long to copy. test_right_or_loud.py has what scripts see of it."""

import pytest
import torch
from dsparam._watch import Watch

LENGTH = (1 << 18) + 5  # The last five values are in no whole row.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("place", [77_777, LENGTH - 1])
def test_a_write_to_one_value_of_a_long_vector_is_found(dtype, place):
    vector = torch.zeros(LENGTH, dtype=dtype)
    watch = Watch({"vector": vector})
    watch.mark(thorough=True)
    assert watch.changes(thorough=True).changed == []
    vector.data[place] = 1
    assert watch.changes(thorough=True).changed == ["vector"]
