"""Table.gather and Table.scatter against NumPy's indexing, for every kind of source and memory."""

import os
import pickle
import runpy
import threading

import hypothesis.extra.numpy as hnp
import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native import ROOT
from servers import engine

import headrace
from benchmarks import page_cache
from headrace._group.save_plan import sharding_info

RANDOM = numpy.random.default_rng(0)
ROWS = RANDOM.integers(0, 2**31, (3000, 1024), numpy.int32)
SMALL_SLOTS = headrace.Engine(headrace.Options(chunk_size="128KiB"))


def saved(path, array=ROWS):
    with open(path, "wb") as file:
        numpy.save(file, array)
        os.fsync(file.fileno())
    return path


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def same(tensor, array):
    return numpy.array_equal(torch.as_tensor(tensor).cpu().numpy(), array)


@st.composite
def tables_and_indices(draw):
    shapes = hnp.array_shapes(min_dims=0, max_dims=3, max_side=6)
    row = draw(shapes | st.sampled_from([(0,), (1025,), (3, 9000), (150_001,)]))
    count = draw(st.integers(1, 20 if numpy.prod(row) > 2000 else 3000))
    dtype = draw(st.sampled_from(["u1", "i2", "f4", "i8"]))
    array = RANDOM.integers(0, 120, (count, *row)).astype(dtype)
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=9))
    index = draw(hnp.arrays("i8", shape, elements=st.integers(-count, count - 1)))
    if draw(st.booleans()):  # neighbours
        index = (index.flat[:1].sum() + numpy.arange(index.size).reshape(shape)) % count
    return array, numpy.asarray(index)


def strided_like(array, device, draw):
    """A view of that shape with gaps and with its axes in any order, and all of its memory."""
    order = draw(st.permutations(range(array.ndim)) | st.just(list(range(array.ndim))))
    gaps = [draw(st.sampled_from([0, 0, 1])) for _ in order]
    dtype = torch.from_numpy(array).dtype
    whole = torch.full([array.shape[d] + gaps[d] for d in order], 125, dtype=dtype, device=device)
    view = whole.permute(numpy.argsort(order).tolist())
    return view[tuple(slice(gap, None) for gap in gaps)], whole


@settings(max_examples=150)
@given(tables_and_indices(), st.booleans(), st.booleans(), st.data())
def test_gather_is_numpys_indexing(tmp_path, device, case, is_cold, ordered, choices):
    array, index = case
    path, wanted = saved(tmp_path / "t.npy", array), numpy.asarray(array[index])
    with headrace.Table(path, device=device, engine=SMALL_SLOTS) as table:
        assert (table.shape, len(table)) == (array.shape, len(array))
        if is_cold:
            evict(path)
        on_device = torch.as_tensor(index, device=device)
        given_index = choices.draw(st.sampled_from([index, on_device, on_device.int()]))
        rows = table.gather(given_index, ordered=ordered)
        assert rows.device == torch.device(device)
        assert same(rows, wanted)
        out, whole = strided_like(wanted, device, choices.draw)
        assert table.gather(given_index, out, ordered=ordered) is out
        assert same(out, wanted)
        assert (whole != 125).sum() == wanted.size


@settings(max_examples=100)
@given(tables_and_indices(), st.booleans(), st.data())
def test_scatter_is_numpys_assignment(tmp_path, device, case, is_cold, choices):
    array, index = case
    path = saved(tmp_path / "t.npy", array)
    values = RANDOM.integers(0, 120, index.shape + array.shape[1:]).astype(array.dtype)
    rows, _ = strided_like(values, device, choices.draw)
    rows.copy_(torch.from_numpy(values))
    with headrace.Table(path, device=device, mode="r+", engine=SMALL_SLOTS) as table:
        if is_cold:
            evict(path)
        table.scatter(torch.as_tensor(index, device=device), rows)
        table.sync()
        for at in numpy.ndindex(index.shape):
            array[index[at]] = values[at]
        assert same(table.gather(range(len(array))), array)
    assert numpy.array_equal(numpy.load(path), array)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("is_cold", [False, True])
def test_many_rows_and_long_rows(tmp_path, device, is_cold, ordered):
    tiny, long = ROWS.reshape(-1, 2), RANDOM.integers(0, 9, (2, 9, 2_000_003), "u1")
    for array, index in [
        (tiny, RANDOM.integers(0, len(tiny), 600_000)),
        (ROWS, RANDOM.integers(0, len(ROWS), 9000)),
        (long, numpy.array([1, 0])),
    ]:
        with headrace.Table(path := saved(tmp_path / "t.npy", array), device=device) as table:
            if is_cold:
                evict(path)
            assert same(
                table.gather(torch.as_tensor(index).to(device), ordered=ordered), array[index]
            )


@pytest.mark.parametrize("ordered", [False, True])
def test_blocks_of_a_paged_cache_are_saved_and_restored(tmp_path, device, ordered):
    (path := tmp_path / "kv.bin").write_bytes(bytes(10 * 4 * 40_000))
    cache = torch.randn(4, 6, 2, 10_000, device=device).bfloat16()
    again = torch.zeros_like(cache)
    shape = cache[:, 0].shape
    with headrace.Table(
        path, device=device, dtype=cache.dtype, row_shape=shape, mode="r+"
    ) as table:
        table.scatter(7, cache[:, 1])
        table.scatter([2, 9], [cache[:, 5], cache[:, 0]])
        table.gather([7], again[:, 3], ordered=ordered)
        table.gather([9, 2], [again[:, 0], again[:, 2]], ordered=ordered)
    assert torch.equal(again[:, [3, 0, 2]], cache[:, [1, 0, 5]])
    assert not again[:, [1, 4, 5]].any()


def test_an_index_may_be_of_any_kind(tmp_path, device):
    jax = pytest.importorskip("jax")
    table, index = headrace.Table(saved(tmp_path / "t.npy"), device=device), [[5, 0], [100, 5]]
    array = numpy.array(index)
    kinds = [
        index,
        array.astype("u1"),
        array.astype(">i2"),
        array.T.copy().T,
        jax.numpy.array(index),
    ]
    for each in [*kinds, torch.tensor(index, device=device).T.contiguous().T]:
        assert same(table.gather(each), ROWS[array])
    for each in (-1, numpy.int64(3), [], range(9, 0, -2)):
        assert same(table.gather(each), ROWS[each])
    for each in ([True], [1.0], array > 1, torch.ones(2), "1", None, [[1], [1, 2]], slice(2)):
        with pytest.raises(headrace.ArgumentError, match="index"):
            table.gather(each)


@pytest.mark.parametrize("framework", ["np", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_rows_come_in_any_framework(tmp_path, framework):
    module = pytest.importorskip({"np": "numpy", "jax": "jax.numpy"}.get(framework, framework))
    device = "cuda:0" if framework == "cupy" else "cpu"
    with headrace.Table(saved(tmp_path / "t.npy"), device=device, framework=framework) as table:
        for ordered in (False, True):
            rows = table.gather(module.array([4, 2]), ordered=ordered)
            assert isinstance(rows, module.ndarray)
            assert rows.tolist() == ROWS[[4, 2]].tolist()


def test_a_bad_call_moves_no_byte(tmp_path, device):
    table = headrace.Table(path := saved(tmp_path / "t.npy"), device=device, mode="r+")
    rows = torch.zeros(2, 1024, dtype=torch.int32, device=device)
    for bad in (3000, -3001, 2**63 - 1, 2**70):
        for call in (table.gather, table.scatter):
            with pytest.raises(IndexError, match="out of range") as caught:
                call([1, bad], rows)
            assert isinstance(caught.value, headrace.ArgumentError)
    with pytest.raises(IndexError):
        table.gather(numpy.array([1, 2**64 - 1], "u8"), rows)
    for wrong in (rows[:1], rows[:, :9], rows.float(), [rows[0], rows[:, ::2].reshape(-1).long()]):
        for call in (table.gather, table.scatter):
            with pytest.raises(headrace.MismatchError):
                call([1, 2], wrong)
    with pytest.raises(headrace.ArgumentError, match="overlap"):
        table.gather([1, 2], rows[:1].expand(2, -1))
    assert not rows.any()
    assert (numpy.load(path) == ROWS).all()
    table.close()
    with pytest.raises(headrace.ArgumentError, match="closed"):
        table.gather([1])


@pytest.mark.parametrize("is_cold", [False, True])
def test_floats_are_converted(tmp_path, device, is_cold):
    weights, index = torch.randn(500, 33), torch.randint(500, (300,))
    path = saved(tmp_path / "t.npy", weights.numpy())
    table = headrace.Table(path, device=device, dtype=torch.bfloat16, mode="r+")
    if is_cold:
        evict(path)
    rows = table.gather(index)
    assert torch.equal(rows.cpu(), weights[index].bfloat16())
    wide = table.gather(index, torch.empty(33, 300, dtype=torch.float64, device=device).T)
    assert torch.equal(wide.cpu(), weights[index].double())
    with pytest.raises(headrace.MismatchError, match="the table's dtype"):
        table.gather(index, rows.half())
    table.scatter(index, rows)
    assert torch.equal(torch.from_numpy(numpy.load(path))[index], rows.float().cpu())


def save_as(kind, weights, folder):
    tensors = {"other": torch.ones(3), "w": weights}
    if kind == "stock":
        safetensors.torch.save_file(tensors, path := folder / "m.safetensors")
    elif kind in ("pt", "transposed"):
        tensors["w"] = weights.T.contiguous().T if kind == "transposed" else weights
        torch.save(tensors, path := folder / "m.pt")
    elif kind == "sharded":
        headrace.save(tensors, path := folder / "m", max_shard_size=100)
    else:
        path = folder / ("m.hrpack" if kind == "packed" else "m.safetensors")
        headrace.save(tensors, path, codec="zstd" if kind == "packed" else None)
    return path


@pytest.mark.parametrize("kind", ["stock", "checked", "packed", "sharded", "pt", "transposed"])
def test_a_tensor_of_any_model_is_a_table(tmp_path, device, kind):
    weights, index = torch.randn(2000, 70).bfloat16(), torch.randint(2000, (300,))
    path = save_as(kind, weights, tmp_path)
    table = headrace.Table(path, "w", device=device)
    for _ in range(2):
        assert torch.equal(table.gather(index).cpu(), weights[index])
    out = torch.empty(70, 300, dtype=torch.float32, device=device).T
    assert torch.equal(table.gather(index, out).cpu(), weights[index].float())
    assert table.report.verified == (kind in ("checked", "packed", "sharded"))
    with pytest.raises(headrace.ArgumentError, match="give the name"):
        headrace.Table(path, device=device)
    with pytest.raises(headrace.ArgumentError, match="only for reading"):
        table.scatter([0], weights[:1])
    if kind != "stock":
        with pytest.raises(headrace.ArgumentError, match="cannot be written in place"):
            headrace.Table(path, "w", device=device, mode="r+", verify=False)
        return
    headrace.Table(path, "w", device=device, mode="r+").scatter([5, 0], weights[:2].to(device))
    weights[[5, 0]] = weights[:2].clone()
    assert torch.equal(safetensors.torch.load_file(path)["w"], weights)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tensor_that_ranks_saved_in_tiles_is_one_table(tmp_path, device, axis):
    whole, request = torch.from_numpy(ROWS[:90, :60].copy()), headrace._native.SaveRequest()
    folder, files = os.fsencode(tmp_path), []
    for number, tile in reversed([*enumerate(whole.chunk(3, axis))]):
        path = os.fsdecode(headrace._native.new_rank_file(folder, request))
        corner = [number * size if at == axis else 0 for at, size in enumerate(tile.shape)]
        headrace.save({"w": tile}, path, metadata=sharding_info({"w": (corner, whole.shape)}))
        files.append(os.path.basename(path))
    headrace._native.commit_ranks(folder, False, files, [("w", "I32", [90, 60])], request)
    table, index = headrace.Table(tmp_path, "w", device=device), torch.randint(90, (200,))
    for _ in range(2):
        assert torch.equal(table.gather(index).cpu(), whole[index])


def test_a_row_is_verified_with_its_block_once(path, device):
    headrace.save({"w": ROWS}, path)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")
    table = headrace.Table(path, device=device)
    for _ in range(2):
        with pytest.raises(headrace.ChecksumError):
            table.gather([3, 2998])
    read = []
    for _ in range(2):
        before = table.report.storage_bytes
        assert same(table.gather([1000, 7]), ROWS[[1000, 7]])
        read.append(table.report.storage_bytes - before)
    assert read[0] >= 2 << 16 > 4 * read[1]
    assert same(headrace.Table(path, device=device, verify=False).gather([2998]), ROWS[[2998]])


def test_a_raw_file_needs_its_shape(tmp_path):
    (path := tmp_path / "t.bin").write_bytes(bytes(12) + ROWS[:9].tobytes())
    table = headrace.Table(path, framework="np", dtype="int32", row_shape=1024, header=12)
    assert same(table.gather([8, 0]), ROWS[[8, 0]])
    for source, arguments, cause in [
        (path, {}, "row_shape"),
        (path, {"row_shape": 1024, "dtype": "int32"}, "whole rows"),
        (path, {"row_shape": 1024}, "its dtype"),
        (saved(tmp_path / "t.npy"), {"row_shape": 4, "dtype": "int32"}, "give no row_shape"),
        (saved(tmp_path / "scalar.npy", numpy.int32(1)), {}, "no rows"),
    ]:
        with pytest.raises(headrace.Error, match=cause):
            headrace.Table(source, framework="np", **arguments)


def test_cold_rows_share_reads_with_their_repeats_and_neighbours(tmp_path, device):
    table = headrace.Table(path := saved(tmp_path / "t.npy"), device=device)
    try:
        page_cache.drop([str(path)])
    except OSError:
        pytest.skip("this file system keeps its pages")
    index = RANDOM.permutation(numpy.repeat([*range(100, 110), 2000], 300))
    assert same(table.gather(index), ROWS[index])
    assert (table.report.storage_bytes, [*table.report.routes]) == (13 * 4096, ["staged"])


def test_a_table_on_a_server_asks_only_for_its_rows(web, device):
    saved(web.folder / "t.npy")
    table = headrace.Table(f"{web.url}/t.npy", device=device, engine=engine())
    index = [2999, 5, 6, 1500, 5]
    assert same(table.gather(index), ROWS[index])
    assert table.report.storage_bytes <= 7 * 4096
    with pytest.raises(headrace.ArgumentError, match="only a local file"):
        headrace.Table(f"{web.url}/t.npy", device=device, mode="r+", engine=engine())


@pytest.mark.parametrize("width", [8, 1024])
def test_a_truncated_table_raises_and_no_signal(tmp_path, device, width):
    array = ROWS.reshape(-1, width)
    table = headrace.Table(path := saved(tmp_path / "t.npy", array), device=device)
    index = numpy.arange(0, 2000, 2)
    table.gather(index)
    for cut in (index[-1], 100):  # within the last row's page, and far before it
        os.truncate(path, 128 + cut * width * 4)
        with pytest.raises(headrace.StorageError, match="truncated"):
            table.gather(numpy.concatenate([[0], index[::-1], [0]]))


def test_threads_share_a_table_and_see_another_tables_writes(tmp_path, device):
    writer = headrace.Table(path := saved(tmp_path / "t.npy"), device=device, mode="r+")
    reader, results = headrace.Table(path, device=device), []

    def work(number):
        index = numpy.arange(number, 3000, 4)
        writer.scatter(index, -ROWS[index])
        results.append(same(reader.gather(index), -ROWS[index]))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == 4 * [True]


@pytest.mark.parametrize("framework", ["pt", "np"])
def test_get_slice_reads_only_the_rows_that_it_names(path, framework):
    array = ROWS.reshape(3000, 4, 256)
    safetensors.torch.save_file({"w": torch.from_numpy(array)}, path)
    whole = torch.from_numpy(array) if framework == "pt" else array
    rows = (
        torch.tensor([[7, -1], [7, 20]]) if framework == "pt" else numpy.array([[7, -1], [7, 20]])
    )
    with headrace.safe_open(path, framework) as file:
        lazy = file.get_slice("w")
        rests = [(), (1,), (slice(1, 3), 5), (..., None, 3), ([0, 3],)]
        for index in [[3, 1], rows, *((rows, *rest) for rest in rests)]:
            assert same(lazy[index], whole[index])
        with pytest.raises(IndexError):
            lazy[[3000]]
        assert 0 < file.report.storage_bytes < 200_000


def test_the_examples_run(tmp_path, device, monkeypatch, capsys):
    def run(example, *arguments):
        command = [example, str(tmp_path / f"{example}.npy"), "--device", device, *arguments]
        monkeypatch.setattr("sys.argv", command)
        runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    losses = [float(line.split()[-1]) for line in run("embedding_table", "--rows", "9000")]
    assert losses[-1] < losses[0] / 100
    assert run("kv_blocks") == ["the blocks were restored"]


def test_a_range_is_checked_before_it_is_expanded(tmp_path):
    table = headrace.Table(saved(tmp_path / "t.npy", ROWS[:3]), framework="np", mode="r+")
    headrace.save({"rows": ROWS[:3]}, tmp_path / "t.safetensors")
    lazy = headrace.safe_open(tmp_path / "t.safetensors", "np").get_slice("rows")
    for call in (table.gather, lambda index: table.scatter(index, ROWS[:4]), lazy.__getitem__):
        # The short ranges come first, so that a missing check fails before it fills the memory.
        for index in (range(4), range(-4, 0), range(10**12), range(10**30, 0, -1)):
            with pytest.raises(IndexError, match=r"3 rows, so the index range\("):
                call(index)
    assert same(table.gather([range(-3, 0), range(2, -1, -1)]), ROWS[[[0, 1, 2], [2, 1, 0]]])


@pytest.mark.parametrize("make", [torch.tensor, numpy.array])
def test_tensors_in_a_list_index_as_in_numpy(tmp_path, make):
    table = headrace.Table(saved(tmp_path / "t.npy", ROWS[:9]), framework="np")
    for index in ([[1], [3]], [[1, 2], [3, 8]], [4, 5]):
        assert same(table.gather([make(each) for each in index]), ROWS[numpy.array(index)])
    for index in ([True, False], [[True], [False]], [1.0]):
        with pytest.raises(headrace.ArgumentError, match="must hold integers"):
            table.gather([make(each) for each in index])


def test_a_pickled_table_opens_its_file_again(tmp_path):
    ROWS[:9].tofile(path := tmp_path / "t.bin")
    cut = {"dtype": torch.int32, "row_shape": iter([1024])}
    with headrace.Table(iter([path]), device="cpu", mode="r+", **cut) as table:
        pickle.loads(pickle.dumps(table)).scatter([2], ROWS[20:21])
        assert same(table.gather([1, 2]), ROWS[[1, 20]])
    with pytest.raises(headrace.ArgumentError, match="closed"):
        pickle.dumps(table)
