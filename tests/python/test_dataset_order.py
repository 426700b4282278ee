"""Which records come, to which rank and in what order; and resuming from a saved state."""

import collections
import itertools
import json
import pathlib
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
def test_a_state_resumes_exactly(tmp_path, device, counts, arguments, width, choices):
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
    second.set_epoch(3)
    assert numbers(second) == whole


@settings(max_examples=80)
@given(counts, arguments, st.booleans(), st.lists(st.integers(1, 5), max_size=3), st.data())
def test_a_state_resumes_at_any_world_size(tmp_path, counts, arguments, is_full, worlds, choices):
    folder, state, seen = write(tmp_path / "data", counts), None, []
    if is_full:
        arguments |= {"shuffle": "full", "shuffle_block_bytes": None, "shuffle_window_bytes": None}
    worlds = [arguments.pop("world_size"), *worlds, 1]
    for stage, world in enumerate(worlds, 1):
        ranks = [
            headrace.Dataset(folder, framework="np", rank=rank, world_size=world, **arguments)
            for rank in range(world)
        ]
        for data in ranks:
            data.load_state_dict(json.loads(json.dumps(state or data.state_dict() | {"epoch": 2})))
        rest = [numbers(data) for data in ranks]
        assert len({len(each) for each in rest}) == 1
        taken = len(rest[0]) if stage == len(worlds) else choices.draw(st.integers(0, len(rest[0])))
        seen += [number for batches in rest for batch in batches[:taken] for number in batch]
        assert len(flat(ranks[0])) > sum(counts) // world - arguments["batch_size"]  # epoch 3
        ranks[0].load_state_dict(state or ranks[0].state_dict() | {"epoch": 2})
        assert numbers(itertools.islice(ranks[0], taken)) == rest[0][:taken]
        state = ranks[0].state_dict()
    assert len(set(seen)) == len(seen)
    assert sum(counts) - len(seen) < (arguments["batch_size"] if arguments["drop_last"] else 1)


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_state_resumes_at_another_world_size(tmp_path, version):
    golden = pathlib.Path(__file__).parent / f"golden/datasets/version-{version}.json"
    for case in json.loads(golden.read_text()):
        state, given = case["state"], case["arguments"] | {"rank": 0, "world_size": 1}
        data = headrace.Dataset(write(tmp_path / "data", case["counts"]), 50, device="cpu", **given)
        data.load_state_dict(state)
        rest = flat(data)
        assert len(rest) == len(set(rest))
        assert set(case["rest"]) <= set(rest)
        assert len(rest) - state["world_size"] * len(case["rest"]) < state["world_size"] * (
            50 if given.get("drop_last") else 1
        )


def test_a_resumed_shuffle_of_blocks_still_reads_blocks(tmp_path, web):
    write(web.folder / "data", [20_480], 256)
    sizes = {"shuffle_block_bytes": 20 << 10, "shuffle_window_bytes": 1 << 20, "shuffle": True}
    two, one = (
        headrace.Dataset(
            f"{web.url}/data/0000.npy", 64, device="cpu", rank=0, world_size=world, **sizes
        )
        for world in (2, 1)
    )
    one.load_state_dict(two.state_dict() | {"position": 1024})
    assert len(flat(one)) == 20_480 - 2048
    assert one.report.storage_bytes < 2 * one.report.bytes


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_weights_mix_sources_and_no_record_repeats_before_its_turn(tmp_path, device, shuffle):
    files = sorted(write(tmp_path / "data", [6000, 300, 50, 3700]).iterdir())
    weights, bounds = dict(zip(files, [3, 6, 0, 1], strict=True)), [0, 6000, 6300, 6350, 10_050]
    data, again = (headrace.Dataset(weights, 500, device=device, shuffle=shuffle) for _ in "12")
    batches = numbers(data)
    for batch in batches:
        counts = numpy.histogram(batch, bounds)[0]
        assert abs(counts - [150, 300, 0, 50]).max() <= (50 if shuffle else 1)
    epochs = [[*itertools.chain(*batches)], flat(data)]
    times = numpy.bincount(epochs[0] + epochs[1], minlength=10_050)
    assert [set(times[a:b]) for a, b in itertools.pairwise(bounds)] == [{1}, {40}, {0}, {0, 1}]
    assert numpy.histogram(epochs[1], bounds)[0].tolist() == [3000, 6000, 0, 1000]
    if shuffle:  # an epoch's part of a source comes from all over it
        assert numpy.histogram(epochs[0], 6, (0, 6000))[0].min() > 400

    state = data.state_dict() | {"epoch": 1, "position": 1000}
    again.load_state_dict(state)
    assert flat(again) == epochs[1][1000:]
    ranks = [
        headrace.Dataset(weights, 500, device=device, shuffle=shuffle, rank=rank, world_size=3)
        for rank in range(3)
    ]
    for each in ranks:
        each.load_state_dict(state)
    assert sorted(flat(itertools.chain(*ranks))) == sorted(epochs[1][1000:])
    with pytest.raises(headrace.MismatchError, match="other weights"):
        headrace.Dataset(
            weights | {files[0]: 4}, 9, device=device, shuffle=shuffle
        ).load_state_dict(state)


def test_a_full_shuffle_depends_on_nothing_but_the_count_and_the_seed(tmp_path, device):
    wide = headrace.Dataset(
        write(tmp_path / "x", [900, 4100], 700), 64, device=device, shuffle="full"
    )
    narrow = headrace.Dataset(write(tmp_path / "y", [5000], 1), 99, device=device, shuffle="full")
    specified = list(specified_order(wide.state_dict(), 0))
    assert flat(wide) == flat(narrow) == specified
    assert sorted(specified) == list(range(5000))
    assert (abs(numpy.diff(specified)) == 1).sum() < 10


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


def random_blocks(state, rank, key):
    records, block = state["records"], state["block_records"]
    part = records // state["world_size"]
    for position in range(rank * part, (rank + 1) * part):
        number, within = divmod(position, block)
        if number < records // block:
            number = permuted(number, records // block, key)
        yield number * block + within


def stratified_blocks(state, rank, key):
    world, window = state["world_size"], state["window_records"]
    full, last = divmod(state["records"] // world, window)
    strata = 1 if window == state["records"] else -(-window // state["block_records"])
    short_place = draw(key, 1) % (full + 1)

    def begin(records, k):
        return records * k * (19 * strata + k) // (20 * strata**2)

    for number in range(full + 1):
        place = permuted(number, full, draw(key, 0)) if number < full else short_place
        for k in range(strata):
            b, t = (begin(each, k + 1) - begin(each, k) for each in (window, last))
            first = world * (full * begin(window, k) + begin(last, k)) + rank * (full * b + t)
            first += place * b + (t if number < full and place >= short_place else 0)
            yield from range(first, first + (b if number < full else t))


def specified_order(state, rank):
    """From docs/formats.md, which saved states rely on."""
    key, window = draw(draw(state["seed"], 0), state["epoch"]), state["window_records"]
    has_strata = state["shuffle"] == 2 and state["block_records"] > 1
    blocks = stratified_blocks if has_strata else random_blocks
    read = list(blocks(state, rank, draw(key, 0)))
    for position in range(state["position"], len(read)):
        number, within = divmod(position, window)
        size = min(window, len(read) - number * window)
        within = permuted(within, size, draw(draw(key, 2 + rank), number))
        yield (read[number * window + within] + draw(key, 1)) % state["records"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_saved_state_keeps_its_order(tmp_path, device, version):
    """Each golden file was written by the release that had that version, and never changes."""
    golden = pathlib.Path(__file__).parent / f"golden/datasets/version-{version}.json"
    for case in json.loads(golden.read_text()):
        folder, given = write(tmp_path / "data", case["counts"]), case["arguments"]
        if "weights" in case:
            folder = dict(zip(sorted(folder.iterdir()), case["weights"], strict=True))
        data, again = (headrace.Dataset(folder, 50, device=device, **given) for _ in "12")
        data.load_state_dict(case["state"])
        again.load_state_dict(data.state_dict())
        for each in (data, again):
            assert flat(each) == case["rest"]
            assert flat(each) == case["next_epoch"]
        if given.get("shuffle") and not {"resize_1_end", "weights"} & {*case, *case["state"]}:
            assert list(specified_order(case["state"], given["rank"])) == case["rest"]


def test_one_window_of_all_records_has_the_specified_order(tmp_path):
    data = headrace.Dataset(write(tmp_path / "data", [700]), 50, framework="np", shuffle=True)
    assert list(specified_order(data.state_dict(), 0)) == flat(data)


def sparse(path, records, record_bytes):
    numpy.lib.format.open_memmap(path, "w+", "u1", (records, record_bytes))
    return path


def test_the_default_mixes_the_classes_of_1_5_gb(tmp_path):
    """The order follows from the state, so the file can be sparse."""
    records = 1_500_000_000 // 4096
    path = sparse(tmp_path / "sorted.npy", records, 4096)
    state = headrace.Dataset(path, 256, framework="np", shuffle=True).state_dict()
    batches = numpy.reshape(list(itertools.islice(specified_order(state, 0), 2560)), (-1, 256))
    for classes, least in [(100, 89), (1000, 218)]:  # a permutation gives 92 and 226
        assert numpy.mean([len(set(batch * classes // records)) for batch in batches]) > least


def test_a_version_1_state_keeps_its_default_window(tmp_path):
    data = headrace.Dataset(
        sparse(tmp_path / "a.npy", 100_000, 4096), 8, framework="np", shuffle=True
    )
    old = {"shuffle": 1, "block_records": 97, "window_records": 31_250}
    data.load_state_dict(data.state_dict() | old | {"version": 1})
    data.set_epoch(3)
    assert old.items() <= data.state_dict().items()


def test_inputs_and_labels_stay_aligned_or_are_refused(tmp_path):
    def pairs(seed=0, **given):
        inputs = headrace.Dataset(tmp_path / "x", 50, framework="np", shuffle=True, **given)
        labels = headrace.Dataset(
            tmp_path / "y", 50, framework="np", shuffle=True, seed=seed, **given
        )
        return [(x[:, 0] == y[:, 0]).all() for x, y in zip(inputs, labels, strict=True)]

    write(tmp_path / "x", [5000], 16)
    write(tmp_path / "y", [5000], 1)
    assert all(pairs())
    assert not any(pairs(seed=1, shuffle_window_bytes=30_000))
    with pytest.raises(headrace.ArgumentError, match="inputs and labels"):
        pairs(shuffle_window_bytes=30_000)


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
def test_resuming_reads_only_what_is_left(tmp_path, shuffle):
    folder = write(tmp_path / "data", [300, 500], 2048)
    first, second = (headrace.Dataset(folder, 10, device="cpu", shuffle=shuffle) for _ in "12")
    list(itertools.islice(first, 70))
    second.load_state_dict(first.state_dict())
    assert len(flat(second)) == 100
    assert second.report.bytes == 100 * 8192


def test_resuming_with_checksums_reads_no_more_than_an_epoch(path):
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
    again.load_state_dict(data.state_dict() | {"epoch": 4, "position": 8})
    again.set_epoch(5)
    assert len(flat(again)) == 135


def test_a_state_of_another_order_is_refused(tmp_path):
    folder = write(tmp_path / "data", [30, 20])
    data = headrace.Dataset(folder, 8, device="cpu", shuffle=True)
    state = data.state_dict()
    for changed, kind, cause in [
        ({"seed": 5}, headrace.MismatchError, "seed was 5 and is 0"),
        ({"version": 4}, headrace.FormatError, "a later Headrace"),
        ({"shuffle": 0}, headrace.MismatchError, "shuffle was 0 and is 2"),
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


def test_a_state_is_refused_for_other_records_of_the_same_size(tmp_path):
    rows = numpy.arange(200_000, dtype="i4").reshape(-1, WIDTH)

    def dataset(name, *arrays, codec=None):
        paths = [tmp_path / f"{name}-{number}" for number in range(len(arrays))]
        paths = [path.with_suffix(".hrpack" if codec else ".safetensors") for path in paths]
        for path, array in zip(paths, arrays, strict=True):
            headrace.save({"x": array}, path, codec=codec)
        return headrace.Dataset(paths, 8, framework="np")

    state = dataset("first", rows, -rows).state_dict() | {"position": 8}
    for same in (dataset("moved", rows, -rows), dataset("packed", rows, -rows, codec="ans")):
        same.load_state_dict(state)
        assert (next(iter(same))["x"] == rows[8:16]).all()
    others = [(-rows, rows)]
    for at in (0, len(rows) // 2, -1):
        others.append((rows, changed := -rows))
        changed[at] += 1
    for arrays in others:
        with pytest.raises(headrace.MismatchError, match="other records"):
            dataset("other", *arrays).load_state_dict(state)


def test_a_tight_budget_halves_the_default_window(tmp_path):
    with (shard := tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(1 << 30)

    def window(**given):
        layout = {"stored_dtype": "uint8", "record_shape": (512,), "framework": "np"}
        data = headrace.Dataset(shard, 64, shuffle=True, **layout, **given)
        return data.state_dict()["window_records"] * 512

    assert (window(), window(memory_budget="256MiB")) == (256 << 20, 128 << 20)


@pytest.mark.parametrize("strict", [True, False])
def test_a_state_of_other_shards_is_refused_before_a_restore_changes_anything(tmp_path, strict):
    def state_with(shard):
        numpy.save(tmp_path / f"{shard}.npy", numpy.zeros((8, 4)))
        data = headrace.Dataset(str(tmp_path / "*.npy"), 4, framework="np")
        return {"weight": numpy.full(3, shard), "data": data}

    run = headrace.Checkpoints(tmp_path / "run")
    run.save(1, state_with(0)).result()
    state = state_with(1)
    with pytest.raises(headrace.MismatchError, match=r"'data' cannot be .* leave the dataset out"):
        run.restore(state, strict=strict)
    assert state["weight"].tolist() == [1, 1, 1]
    run.restore({"weight": state["weight"]}, strict=strict)
    assert state["weight"].tolist() == [0, 0, 0]
