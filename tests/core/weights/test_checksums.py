"""What a checksum ignores, and what it does not."""

import pytest
import torch

from rollbook_core.weights import checksums
from rollbook_core.weights.checksums import bits, checksum, total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_parts_add_up_to_the_whole_however_they_are_cut_turned_or_padded(dtype):
    whole = torch.randn(300, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    parts = [whole[:, :123].T, torch.nn.functional.pad(whole[:, 123:], (0, 7)).float()]
    assert total(checksum(part, dtype) for part in parts) == checksum(whole, dtype)


def test_no_two_numbers_have_one_checksum():
    x = torch.arange(-(2**15), 2**15)
    terms = (x + 2 * x * x * (x + checksums._K)) % 2**32
    assert len(terms.unique()) == len(x)
    assert checksum(x[7].short().view(torch.bfloat16), torch.bfloat16) == terms[7]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_changes_of_the_last_bit_show_even_if_their_sum_is_zero(dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1000, generator=generator).bfloat16().to(dtype)
    before = checksum(values, dtype)
    for _ in range(2000):
        up, down = torch.randperm(1000, generator=generator)[:2].tolist()
        changed = values.clone()
        bits(changed)[up] += 1
        bits(changed)[down] -= 1
        is_a_swap = changed[up] == values[down]
        assert (checksum(changed, dtype) == before) == is_a_swap
