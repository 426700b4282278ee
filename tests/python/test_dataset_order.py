"""Which records come, to which rank and in what order; and going on from a saved state."""

import collections
import itertools
import json
import shutil

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace

WIDTH = 4


def write(folder, counts, width=WIDTH):
    """Each record holds its number."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for shard, (begin, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
        rows = numpy.arange(begin, end, dtype="i4").repeat(width).reshape(-1, width)
        numpy.save(folder / f"{shard:04}.npy", rows)
    return folder


def numbers(batches):
    found = []
    for batch in batches:
        assert (batch == batch[:, :1]).all()
        found.append(batch[:, 0].tolist())
    return found


def flat(batches):
    return [number for batch in numbers(batches) for number in batch]


counts = st.lists(st.integers(0, 40) | st.integers(0, 3000), min_size=1, max_size=5)
arguments = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 300),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 2**63 - 1),
        "drop_last": st.booleans(),
        "shuffle_block_bytes": st.integers(1, 200),
        "shuffle_window_bytes": st.integers(1, 20_000),
        "world_size": st.integers(1, 5),
    }
)


@settings(max_examples=60)
@given(counts, arguments, st.integers(0, 5))
def test_each_record_comes_once_an_epoch(tmp_path, device, counts, arguments, epoch):
    folder = write(tmp_path / "data", counts)
    size, world = arguments["batch_size"], arguments["world_size"]
    seen, lengths = [], set()
    for rank in range(world):
        data = headrace.Dataset(folder, device=device, rank=rank, **arguments)
        data.set_epoch(epoch)
        batches = numbers(data)
        assert all(
            len(batch) == size for batch in batches[: None if arguments["drop_last"] else -1]
        )
        lengths |= {len(batches), len(data)}
        seen += itertools.chain(*batches)
    assert len(lengths) == 1
    assert len(set(seen)) == len(seen)
    assert set(seen) <= set(range(sum(counts)))
    assert sum(counts) - len(seen) < world * (size if arguments["drop_last"] else 1)
    assert arguments["shuffle"] or seen == sorted(seen)


@settings(max_examples=60)
@given(counts, arguments, st.sampled_from([WIDTH, 1024]), st.data())
def test_a_state_goes_on_exactly(tmp_path, device, counts, arguments, width, choices):
    folder = write(tmp_path / "data", counts, width)
    rank = choices.draw(st.integers(0, arguments["world_size"] - 1))
    first = headrace.Dataset(folder, device="cpu", rank=rank, **arguments)
    first.set_epoch(3)
    whole = numbers(first)
    taken = choices.draw(st.integers(0, len(whole)))
    first.set_epoch(3)
    assert numbers(itertools.islice(first, taken)) == whole[:taken]

    second = headrace.Dataset(folder, device=device, rank=rank, **arguments)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.set_epoch(second.epoch)
    assert numbers(second) == whole[taken:]
    assert numbers(second) == whole


def test_the_order_is_the_same_for_any_batch_budget_route_and_device(tmp_path, device):
    folder = write(tmp_path / "data", [5000, 0, 7001])

    def order(size=64, device="cpu", epoch=0, **changed):
        given = {"shuffle": True, "seed": 1, "shuffle_window_bytes": 9000} | changed
        data = headrace.Dataset(folder, size, device=device, **given)
        data.set_epoch(epoch)
        return flat(data)

    usual = order()
    assert order(1000, device) == order((5, 900), device) == usual
    assert order(device=device, memory_budget=20_000, require="cached") == usual
    others = [
        order(seed=2),
        order(epoch=1),
        order(shuffle_block_bytes=32),
        order(shuffle_window_bytes=900),
    ]
    assert len({tuple(each) for each in [usual, *others]}) == 5


def specified_order(
    records, record_bytes, seed, epoch, rank, world, shuffle_block_bytes, shuffle_window_bytes
):
    """From docs/formats.md, which saved states rely on."""

    def draw(key, number):
        bits = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    def permuted(index, size, key):
        half = max(3, ((size - 1).bit_length() + 1) // 2)
        while size > 1:
            for turn in range(6):
                high, low = divmod(index, 2**half)
                index = low * 2**half + (high ^ draw(key, 6 * low + turn)) % 2**half
            if index < size:
                break
        return index

    key, part = draw(draw(seed, 0), epoch), records // world
    block = max(1, min(shuffle_block_bytes // record_bytes, records // 1024))
    window = max(1, min(shuffle_window_bytes // record_bytes, part))
    for position in range(part):
        number, within = divmod(position, window)
        size = min(window, part - number * window)
        within = permuted(within, size, draw(draw(key, 2 + rank), number))
        number, within = divmod(rank * part + number * window + within, block)
        if number < records // block:
            number = permuted(number, records // block, draw(key, 0))
        yield (number * block + within + draw(key, 1)) % records


def test_a_state_of_version_1_keeps_its_order(tmp_path, device):
    folder = write(tmp_path / "data", [5000, 2003])
    given = {
        "seed": 7,
        "rank": 1,
        "world_size": 2,
        "shuffle_block_bytes": 80,
        "shuffle_window_bytes": 9000,
    }
    data = headrace.Dataset(folder, 100, device=device, shuffle=True, **given)
    data.load_state_dict(
        {
            "version": 1,
            "epoch": 2,
            "position": 1234,
            "records": 7003,
            "shards_checksum": 490755228,
            "world_size": 2,
            "shuffle": 1,
            "seed": 7,
            "block_records": 5,
            "window_records": 562,
        }
    )
    assert flat(data) == list(specified_order(7003, 16, 7, 2, 1, 2, 80, 9000))[1234:]


def test_a_shuffle_mixes_shards_and_favours_no_order(tmp_path):
    data = headrace.Dataset(
        write(tmp_path / "data", [20_000] * 10),
        512,
        device="cpu",
        shuffle=True,
        shuffle_window_bytes=400_000,
    )
    batches = numbers(data)
    assert min(len({number // 20_000 for number in batch}) for batch in batches[:-1]) >= 9
    assert abs(numpy.corrcoef(numpy.concatenate(batches), numpy.arange(200_000))[0, 1]) < 0.1

    tiny = headrace.Dataset(write(tmp_path / "data", [4]), 4, framework="np", shuffle=True)
    orders = collections.Counter()
    for epoch in range(1200):
        tiny.set_epoch(epoch)
        orders[tuple(flat(tiny))] += 1
    assert len(orders) == 24
    assert 25 < min(orders.values()) <= max(orders.values()) < 80


@pytest.mark.parametrize("shuffle", [False, True])
def test_going_on_reads_only_what_is_left(tmp_path, shuffle):
    folder = write(tmp_path / "data", [300, 500], 2048)
    first, second = (headrace.Dataset(folder, 10, device="cpu", shuffle=shuffle) for _ in "12")
    list(itertools.islice(first, 70))
    second.load_state_dict(first.state_dict())
    assert len(flat(second)) == 100
    assert second.report.bytes == 100 * 8192


def test_going_on_among_checksums_reads_no_more_than_an_epoch(path):
    headrace.save({"rows": torch.rand(5000, 1024)}, path)
    data = headrace.Dataset(path, 100, device="cpu", shuffle=True)
    list(data)
    epoch = data.report.storage_bytes
    data.load_state_dict(data.state_dict() | {"position": 2500})
    assert len(list(data)) == 25
    assert data.report.storage_bytes <= 1.05 * epoch


def test_a_state_goes_into_checkpoints(tmp_path):
    folder, run = write(tmp_path / "data", [90, 45]), headrace.Checkpoints(tmp_path / "run")
    data, again = (headrace.Dataset(folder, 8, device="cpu", shuffle=True) for _ in "12")
    data.set_epoch(4)
    batches = iter(data)
    list(itertools.islice(batches, 5))
    run.save(5, {"data": data, "weights": torch.ones(2)}).result()
    run.restore({"data": again, "weights": torch.zeros(2)})
    assert again.epoch == 4
    assert flat(again) == flat(batches)
    again.load_state_dict(data.state_dict() | {"position": 8})
    again.set_epoch(5)
    assert len(flat(again)) == 135


def test_a_state_of_another_order_is_refused(tmp_path):
    folder = write(tmp_path / "data", [30, 20])
    data = headrace.Dataset(folder, 8, device="cpu", shuffle=True)
    state = data.state_dict()
    for changed, kind, cause in [
        ({"seed": 5}, headrace.MismatchError, "seed was 5 and is 0"),
        ({"world_size": 2}, headrace.MismatchError, "world_size was 2 and is 1"),
        ({"version": 2}, headrace.FormatError, "a later Headrace"),
        ({"position": 51}, headrace.ArgumentError, "past the end"),
        ({"epoch": "3"}, headrace.ArgumentError, "must be an integer"),
    ]:
        with pytest.raises(kind, match=cause):
            data.load_state_dict(state | changed)
    with pytest.raises(headrace.ArgumentError, match="lacks 'version'"):
        data.load_state_dict({})
    other = headrace.Dataset(write(folder, [20, 30]), 8, device="cpu", shuffle=True)
    with pytest.raises(headrace.MismatchError, match="shards_checksum"):
        other.load_state_dict(state)


def test_the_rank_comes_from_torch_distributed(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    folder = write(tmp_path / "data", [40])
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    try:
        assert flat(headrace.Dataset(folder, 3, device="cpu")) == list(range(20, 30))
        assert len(flat(headrace.Dataset(folder, 3, device="cpu", world_size=1))) == 40
        with pytest.raises(headrace.ArgumentError, match="give a rank"):
            headrace.Dataset(folder, 3, device="cpu", world_size=2)
    finally:
        torch.distributed.destroy_process_group()
