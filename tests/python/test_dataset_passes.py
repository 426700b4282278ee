"""A pass's life: streams, frameworks, leaving early, the page cache, limits and the report."""

import contextlib
import os
import pathlib
import threading
import time

import numpy
import pytest
import torch
from servers import engine, hold_data

import headrace
from benchmarks import page_cache

ROWS = numpy.random.default_rng(0).integers(0, 2**31, (4000, 1024), numpy.int32)


@pytest.fixture
def shard(tmp_path):
    with (tmp_path / "rows.npy").open("wb") as file:
        numpy.save(file, ROWS)
        os.fsync(file.fileno())
    return tmp_path / "rows.npy"


@pytest.fixture
def served(web):
    numpy.save(web.folder / "rows.npy", ROWS)
    return f"{web.url}/rows.npy"


def held():
    names = []
    for thread in pathlib.Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            names.append((thread / "comm").read_text())
    threads = [name for name in names if name.startswith(("headrace-issue", "headrace-reap"))]
    files = [
        each for each in pathlib.Path("/proc/self/fd").iterdir() if "rows" in str(each.resolve())
    ]
    return len(threads), len(files), torch.cuda.memory_allocated()


def test_leaving_early_frees_everything(shard, device):
    before, data = held(), headrace.Dataset(shard, 10, device=device, shuffle=True)
    assert held() == before
    for _ in data:
        assert held()[0] == before[0] + 2
        break
    del _
    deadline = time.monotonic() + 60
    while held() != before:  # a thread stays in /proc for a moment after it was joined
        assert time.monotonic() < deadline
    assert (data.state_dict()["position"], data.report.records) == (10, 10)
    assert sum(map(len, data)) == len(ROWS)


def test_a_new_pass_ends_the_old_one(shard):
    data = headrace.Dataset(shard, 10, framework="np")
    old = iter(data)
    next(old)
    new = iter(data)
    assert data.state_dict()["position"] == 0
    assert (next(new) == ROWS[:10]).all()
    with pytest.raises(headrace.ArgumentError, match="ended by another"):
        next(old)
    assert (next(new) == ROWS[10:20]).all()


@pytest.mark.parametrize("framework", ["jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_frameworks_own_their_batches(shard, device, framework):
    module = pytest.importorskip(framework)
    device = "cuda:0" if framework == "cupy" else device
    batches = list(headrace.Dataset(shard, 900, device=device, framework=framework))
    assert isinstance(batches[0], module.ndarray if framework == "cupy" else module.Array)
    to_host = module.asnumpy if framework == "cupy" else numpy.asarray
    assert (numpy.concatenate([to_host(batch) for batch in batches]) == ROWS).all()


@pytest.mark.gpu
@pytest.mark.parametrize("is_named", [False, True])
def test_a_consumer_may_run_far_ahead_of_its_stream(shard, is_named):
    stream, seen = torch.cuda.Stream(), []
    data = headrace.Dataset(shard, 50, memory_budget="1MiB", stream=stream if is_named else None)
    batches = iter(data)
    for _ in range(len(data)):
        if is_named:
            batch = next(batches)
        with torch.cuda.stream(stream):
            batch = batch if is_named else next(batches)
            torch.cuda._sleep(10_000_000)
            seen.append(batch.clone())
            batch.fill_(-1)  # in a block that a later batch gets
    assert next(batches, None) is None
    stream.synchronize()
    assert (torch.cat(seen).cpu().numpy() == ROWS).all()
    assert data.report.limit == "compute"


def read_ahead(data, records):
    """Returns once the dataset has read that many records in this pass."""
    deadline = time.monotonic() + 60
    while data.report.bytes < min(records, len(ROWS)) * ROWS[0].nbytes:
        assert time.monotonic() < deadline
        os.sched_yield()


def compute_for_longer_than_the_reads(data):
    """Takes one batch, lets all reads end, and then works until the report's clock has passed
    three times what they took."""
    batches = iter(data)
    next(batches)
    read_ahead(data, len(ROWS))
    seconds = data.report.seconds
    while data.report.seconds < 3 * seconds:
        os.sched_yield()
    list(batches)


def test_the_report_counts_what_was_taken_and_read(served, device):
    data = headrace.Dataset(served, 200, device=device, engine=engine())
    list(data)
    report = data.report
    assert (report.batches, report.records, report.bytes) == (20, 4000, ROWS.nbytes)
    assert report.routes == {"remote": ROWS.nbytes}


def test_a_server_that_holds_up_the_consumer_is_the_limit(served, web, device):
    data, release = (
        headrace.Dataset(served, 4000, device=device, engine=engine()),
        threading.Event(),
    )
    asked = []

    def answer_once_the_reads_dominate(request):
        asked.append(data.report.seconds)
        while not release.is_set() and data.report.io_seconds < 10 * asked[0] + 0.2:
            os.sched_yield()
        release.set()

    web.script = answer_once_the_reads_dominate
    batches = iter(data)
    next(batches)
    report = data.report
    assert report.limit == "storage"
    assert report.wait_seconds > 5 * asked[0]
    assert report.compute_seconds < report.wait_seconds


def test_a_consumer_that_works_for_longer_than_the_reads_is_the_limit(served, device):
    data = headrace.Dataset(served, 2000, device=device, engine=engine())
    compute_for_longer_than_the_reads(data)
    report = data.report
    assert report.limit == "compute"
    assert 0 < report.io_seconds < report.seconds / 2 < report.compute_seconds


def test_a_late_read_overlaps_the_consumer_and_deepens_the_prefetch(served, web):
    data = headrace.Dataset(served, 256, framework="np", engine=engine())
    second_asked, release = threading.Event(), threading.Event()

    def hold_the_second_batch(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if first <= 3 << 19 <= last:
            second_asked.set()
            release.wait(60)
        elif first <= 1 << 19 <= last:
            second_asked.wait(60)

    web.script = hold_the_second_batch
    batches = iter(data)
    next(batches)
    before = data.report
    while data.report.seconds < 10 * before.seconds:
        os.sched_yield()
    overlap = data.report.overlap_factor
    release.set()
    next(batches)
    assert overlap > 0.85
    assert data.report.prefetch_bytes > before.prefetch_bytes


def test_a_range_of_sizes_takes_what_is_ready(shard):
    data = headrace.Dataset(shard, (3, 500), framework="np")
    batches = []
    for batch in data:
        batches.append(batch)
        read_ahead(data, sum(map(len, batches)) + 500)
    assert all(3 <= len(batch) <= 500 for batch in batches[:-1])
    assert max(map(len, batches)) == 500
    assert (numpy.concatenate(batches) == ROWS).all()
    with pytest.raises(TypeError, match="not known"):
        len(data)


def test_a_dataset_that_storage_did_not_hold_up_stays_out_of_the_page_cache(shard):
    """The C++ tests have a drive that is slow on demand, and so check the opposite case."""
    data = headrace.Dataset(shard, 2000, framework="np", dtype="int32", shuffle=True)
    try:
        page_cache.drop([str(shard)])
    except OSError:
        pytest.skip("this file system keeps its pages")
    for _ in range(2):
        compute_for_longer_than_the_reads(data)
        assert data.report.limit == "compute"
        assert data.report.routes["staged"] > 0.99 * ROWS.nbytes  # the header's page is cached
    assert page_cache.cached_share([str(shard)]) < 0.05


@pytest.mark.parametrize(
    ("arguments", "mode", "fills"),
    [
        ({"shuffle": True}, "auto", True),
        ({"shuffle": True}, "bypass", False),
        ({"shuffle": "full"}, "auto", False),
    ],
)
def test_the_default_shuffle_reads_cold_shards_whole_if_it_is_waited_for(
    shard, arguments, mode, fills
):
    own = headrace.Engine(headrace.Options(page_cache=mode))
    # With a buffer of one batch, the loop waits for every read.
    small = {
        "memory_budget": 409_600,
        "shuffle_window_bytes": 1 if arguments["shuffle"] is True else None,
    }
    data = headrace.Dataset(shard, 100, framework="np", engine=own, **small, **arguments)
    try:
        page_cache.drop([str(shard)])
    except OSError:
        pytest.skip("this file system keeps its pages")
    assert sorted(numpy.concatenate(list(data))[:, 0]) == sorted(ROWS[:, 0])
    assert ("fill_shuffled" in [each["code"] for each in data.report.page_cache]) == fills
    assert (page_cache.cached_share([str(shard)]) > 0.5) == fills


def test_a_shard_that_shrinks_in_mid_epoch_is_an_error(shard, device):
    batches = iter(headrace.Dataset(shard, 10, device=device, memory_budget="1MiB"))
    next(batches)
    os.truncate(shard, 8 << 20)
    with pytest.raises(headrace.StorageError, match=r"rows\.npy"):
        list(batches)


def test_a_signal_handler_can_save_the_state_and_end_the_wait(served, web):
    data, states = headrace.Dataset(served, 10, framework="np", engine=engine()), []
    release = threading.Event()

    def handle():
        states.append(data.state_dict())
        raise KeyboardInterrupt

    web.script = hold_data(release, handle)
    with pytest.raises(KeyboardInterrupt):
        list(data)
    release.set()
    assert states == [data.state_dict()]


def test_another_thread_may_ask_for_the_report_as_passes_end(tmp_path, python):
    numpy.save(tmp_path / "a.npy", numpy.arange(20))
    script = """
import sys, threading, headrace
data = headrace.Dataset(sys.argv[1], 10, framework="np")
def watch():
    while data.report and data.state_dict():
        pass
sys.setswitchinterval(1e-5)
threading.Thread(target=watch, daemon=True).start()
print(sum(len(batch) for _ in range(500) for batch in data))
"""
    assert python(script, tmp_path) == "10000"


def test_many_shards_few_descriptors_a_fork_and_an_exit_in_mid_epoch(tmp_path, python):
    for number in range(1000):
        numpy.save(tmp_path / f"{number}.npy", numpy.arange(5 * number, 5 * number + 5))
    script = """
import os, resource, sys, numpy, headrace
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
data = headrace.Dataset(sys.argv[1], 64, framework="np", shuffle=True)
def is_whole():
    return sorted(numpy.concatenate(list(data))) == list(range(5000))
assert is_whole()
batches = iter(data)
next(batches)
if os.fork() == 0:
    os._exit(0 if is_whole() else 1)
print(os.wait()[1], len(next(batches)))
"""
    assert python(script, tmp_path) == "0 64"


def test_the_example_resumes_bit_for_bit_after_a_kill(kill_and_resume):
    first, last = map(float, kill_and_resume("train_from_shards.py", "run").split()[-3::2])
    assert last < first / 2
