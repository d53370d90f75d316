import random

import pytest
import torch

from workers.backends.multi_arange import multi_arange


def one_by_one(starts, ends, steps):
    ranges = zip(starts, ends, steps, strict=True)
    return [x for a, b, step in ranges if (b - a) * step > 0 for x in torch.arange(a, b, step)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_equals_arange_on_random_ranges(dtype):
    pick = random.Random(0)
    low, high = max(torch.iinfo(dtype).min, -128), min(torch.iinfo(dtype).max, 255)
    for _ in range(150):
        count = pick.randrange(6)
        values = {
            "starts": [pick.randint(low, high) for _ in range(count)],
            "ends": [pick.choice([0, low, high, pick.randint(low, high)]) for _ in range(count)],
            "steps": [
                pick.choice([low, high, pick.randint(max(low, -9), 9)]) for _ in range(count)
            ],
        }
        given = {
            name: torch.tensor(own, dtype=dtype)
            for name, own in values.items()
            if name == "ends" or pick.random() < 0.7
        }
        used = {"starts": [0] * count, "steps": [1] * count} | {n: values[n] for n in given}
        expected = torch.tensor(one_by_one(**used), dtype=dtype)
        for length in None, len(expected):
            torch.testing.assert_close(multi_arange(**given, output_length=length), expected)
        assert all(tensor.tolist() == values[name] for name, tensor in given.items())


def test_positional_order_with_empty_ranges_anywhere():
    starts, ends, steps = torch.tensor(
        [[4, 0, 2, 1, 9, 0], [4, 3, 7, 8, 4, -1], [1, 1, -1, 0, -2, 1]]
    )
    assert multi_arange(starts, ends, steps, 6).tolist() == [0, 1, 2, 9, 7, 5]


@pytest.mark.parametrize(("dtype", "most"), [(torch.int32, 2**31 - 1), (torch.int64, 2**62 - 1)])
def test_wide_ranges_are_exact(dtype, most):
    ranges = torch.tensor([[-most, most], [most, -most], [most - 1, 1 - most]], dtype=dtype)
    assert multi_arange(*ranges).tolist() == [-most, -1, most - 2, most, 1, 2 - most]


@pytest.mark.parametrize("names", [["ends"], ["starts", "ends"], ["starts", "ends", "steps"]])
def test_reads_no_value_when_given_the_length(names):
    """A meta tensor has no values, so whatever would wait for a GPU raises here."""
    given = {name: torch.empty(3, dtype=torch.int32, device="meta") for name in names}
    result = multi_arange(**given, output_length=7)
    assert (result.shape, result.dtype, result.device.type) == ((7,), torch.int32, "meta")
    with pytest.raises(RuntimeError):
        multi_arange(**given)


GOOD = torch.tensor([1, 2])


@pytest.mark.parametrize("name", ["starts", "ends", "steps"])
@pytest.mark.parametrize("odd", [GOOD[0], GOOD[None], GOOD[:1], GOOD.int(), GOOD.to("meta")])
def test_refuses_inputs_that_differ(name, odd):
    with pytest.raises(ValueError, match="alike"):
        multi_arange(**{"starts": GOOD, "ends": GOOD, "steps": GOOD, name: odd})


@pytest.mark.parametrize("ends", [None, GOOD[0], GOOD[None], GOOD.float(), GOOD.bool()])
def test_refuses_ends_that_are_not_a_row_of_integers(ends):
    with pytest.raises(ValueError):
        multi_arange(ends=ends)
