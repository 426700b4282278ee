import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import files
import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
import training_ranks
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import headrace
from headrace.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def launch(job, folder, world, device="cpu"):
    """Gives each rank's status. `async_save` needs a backend for the CPU."""
    kind, backend = torch.device(device).type, "cpu:gloo,cuda:nccl"
    return training_ranks.launch(job, world, folder, world, kind, device=kind, gpu_backend=backend)


def succeed(*job):
    assert set(launch(*job)) == {0}


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    succeed(ranks.save, folder := tmp_path_factory.mktemp("ranks"), 4)
    return folder


def test_a_lost_rank_leaves_no_checkpoint_and_the_next_save_clears_up(world, device, tmp_path):
    assert all(launch(ranks.lose_a_rank, tmp_path, world, device)), "a rank succeeded or hangs"
    assert len(list(tmp_path.glob("tensors/.headrace-ranks/*.part"))) == world
    with pytest.raises(FileNotFoundError):
        headrace.load(tmp_path / "tensors", "cpu")
    succeed(ranks.save, tmp_path, world, device)
    assert len(os.listdir(tmp_path / "tensors")) == world + 1
    succeed(ranks.load, tmp_path, {2: 4, 4: 2}[world], device)


def test_a_failure_on_one_rank_is_raised_on_all(world, device, tmp_path):
    succeed(ranks.fail_on_one_rank, tmp_path, world, device)
    with pytest.raises(FileNotFoundError):
        headrace.load(tmp_path / "failed", "cpu")


@pytest.mark.parametrize("count", [3, 1])
def test_four_ranks_save_and_others_restore(count, device, four_ranks):
    succeed(ranks.load, four_ranks, count, device)


def test_ranks_save_to_a_bucket_and_others_restore(bucket, world, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TESTS_BUCKET", bucket.url)
    succeed(ranks.save, tmp_path, world, device)
    assert len(bucket.listed()) >= 2 * (world + 1)
    succeed(ranks.load, tmp_path, 3, device)


@pytest.mark.gpu
def test_a_rank_saves_from_a_gpu(tmp_path):
    succeed(ranks.save, tmp_path, 1, "cuda")
    files.assert_same(headrace.load(tmp_path / "tensors", verify=True), ranks.whole_tensors())


def test_it_opens_as_whole_tensors(four_ranks, device):
    source, wanted = four_ranks / "tensors", ranks.whole_tensors()
    files.assert_same(headrace.load(source, device, verify=True), wanted)
    with headrace.safe_open(source, "pt", device) as file:
        for name in ("rows", "columns", "grid"):
            for index in (slice(3, None, 4), (slice(1, 8), slice(2, None, 3)), (..., -1)):
                assert torch.equal(file.get_slice(name)[index].cpu(), wanted[name][index])


def test_pytorchs_own_reader_reads_the_tensors(four_ranks):
    wanted = ranks.whole_tensors()
    state = {name: torch.zeros_like(each) for name, each in wanted.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(four_ranks / "tensors")))
    files.assert_same(state, wanted)


def test_a_slice_needs_only_its_own_files_but_a_missing_one_is_an_error(four_ranks, tmp_path):
    for path in (four_ranks / "tensors").iterdir():
        if not path.name.startswith("shard-00003"):
            (tmp_path / path.name).symlink_to(path)
    top = headrace.load(tmp_path, "cpu", names="rows", slices={"rows": slice(300)})
    assert torch.equal(top["rows"], ranks.whole_tensors()["rows"][:300])
    with pytest.raises(FileNotFoundError, match="shard-00003"):
        headrace.load(tmp_path, "cpu")


def test_a_folder_that_holds_a_checkpoint_is_refused(tmp_path):
    stock = [dcp.FileSystemWriter, lambda path: dcp.HuggingFaceStorageWriter(str(path))]
    for number, first in enumerate([Writer, *stock]):
        (folder := tmp_path / str(number)).mkdir()
        dcp.save({"t": torch.ones(3)}, storage_writer=first(folder))
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(dcp.CheckpointException, match="already holds a checkpoint"):
            dcp.save({"t": torch.zeros(3)}, storage_writer=Writer(folder))
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_of_two_racing_jobs_one_commits(tmp_path):
    written, failures = threading.Barrier(2), []

    class Racer(Writer):
        def finish(self, metadata, results):
            written.wait(60)
            super().finish(metadata, results)

    def save(value):
        try:
            dcp.save({"a": torch.full((3,), value), "n": value}, storage_writer=Racer(tmp_path))
        except dcp.CheckpointException as error:
            failures.append(str(error))

    threads = [threading.Thread(target=save, args=(value,)) for value in (1, 2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    state = _load_state_dict_from_keys(storage_reader=Reader(tmp_path))
    assert state["a"].tolist() == [state["n"]] * 3
    assert ["already holds" in text for text in failures] == [True]
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("budget", [None, 0])
def test_async_save_keeps_the_state_at_the_call(budget, tmp_path, device):
    writer = Writer(tmp_path, engine=headrace.Engine(headrace.Options(snapshot_host_budget=budget)))
    matrix = torch.zeros(700, 900, device=device)
    state = {"m": {"a": matrix, "t": matrix.t(), "e": matrix[:0]}, "l": [1, matrix[0]], "n": [0]}
    pending = []
    for step in range(3):
        pending.append(
            dcp.async_save(state, storage_writer=writer, checkpoint_id=tmp_path / str(step))
        )
        matrix += 1
        state["n"][0] += 1
    for step, each in enumerate(pending):
        each.result()
        loaded = _load_state_dict_from_keys(storage_reader=Reader(tmp_path / str(step)))
        assert loaded["n"] == [step]
        assert all((tensor == step).all() for tensor in [*loaded["m"].values(), loaded["l"][1]])
    place = "streamed" if budget == 0 else "host" if device == "cpu" else "pinned"
    assert writer.report.snapshot.keys() == {place}

    with pytest.raises(dcp.CheckpointException, match="already holds"):
        dcp.async_save(state, storage_writer=writer).result()
    matrix += 1
    dcp.save(state, storage_writer=writer, checkpoint_id=tmp_path / "later")
    assert (headrace.load(tmp_path / "later", "cpu")["m.a"] == 4).all()


def test_a_rank_with_several_pieces_of_a_tensor_reports_them_all(tmp_path, device):
    whole = torch.randn(7, 100, device=device)
    pieces = LocalShardsWrapper([whole[:, :30].clone(), whole[:, 30:].clone()], [(0, 0), (0, 30)])
    writer = Writer(tmp_path, engine=headrace.Engine(headrace.Options(snapshot_host_budget=0)))
    dcp.async_save({"w": pieces}, storage_writer=writer).result()
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    files.assert_same(headrace.load(tmp_path, device), {"w": whole})
    assert writer.report.snapshot == {"streamed": whole.nbytes}
    assert writer.report.bytes == sum(writer.report.routes.values()) >= whole.nbytes


def test_planners_that_change_tensors(tmp_path):
    class Doubling(DefaultSavePlanner):
        def transform_object(self, item, value):
            return value * 2

    class Halving(DefaultLoadPlanner):
        buffer = torch.empty(3)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor / 2)

    saved = {"a": torch.randn(3), "b": torch.randn(3)}
    with pytest.raises(dcp.CheckpointException, match="needs another stager"):
        dcp.async_save(saved, storage_writer=Writer(tmp_path), planner=Doubling()).result()
    dcp.save(saved, storage_writer=Writer(tmp_path), planner=Doubling())
    state = {name: torch.zeros(3) for name in saved}
    dcp.load(state, storage_reader=(reader := Reader(tmp_path)), planner=Halving())
    assert (reader.report.bytes, reader.report.verified) == (24, True)
    files.assert_same(state, saved)


@pytest.mark.parametrize("name", ["headrace.json", "shard-00001-model-00001-of-00001.safetensors"])
def test_damage_is_named_through_pytorch(name, tmp_path):
    dcp.save({"t": torch.ones(3)}, storage_writer=Writer(tmp_path))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1] + b" ")
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load({"t": torch.zeros(3)}, storage_reader=Reader(tmp_path))
    error, _ = caught.value.failures[0]
    assert isinstance(error, headrace.ChecksumError)
    assert name in str(error)


def test_a_reused_writer_ends_each_save_in_its_own_folder(tmp_path):
    writer = Writer(tmp_path / "first")
    pending = dcp.async_save({"t": torch.ones(1 << 22)}, storage_writer=writer)
    dcp.save({"t": torch.zeros(1)}, storage_writer=writer, checkpoint_id=tmp_path / "second")
    pending.result()
    sums = [headrace.load(tmp_path / name, "cpu")["t"].sum() for name in ("first", "second")]
    assert sums == [1 << 22, 0]


def test_a_url_that_cannot_be_written_is_refused_and_not_taken_for_a_local_folder(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="not supported"):
        dcp.save({"t": torch.ones(1)}, storage_writer=Writer("gs://bucket/step"))
    assert not os.listdir(tmp_path)


def test_a_state_that_did_not_fit_is_held_for_a_thread_of_any_name(tmp_path):
    class Slow(DefaultSavePlanner):
        def finish_plan(self, plan):
            time.sleep(0.5)
            return super().finish_plan(plan)

    writer = Writer(tmp_path, engine=headrace.Engine(headrace.Options(snapshot_host_budget=0)))
    state = {"t": torch.zeros(1000)}
    given = {"storage_writer": writer, "planner": Slow()}
    saver = threading.Thread(target=dcp.save, args=[writer.stage(state)], kwargs=given)
    saver.start()
    writer.synchronize_staging()
    state["t"] += 1
    saver.join()
    assert not headrace.load(tmp_path, "cpu")["t"].any()


@pytest.mark.parametrize("fault", ["already holds", "no plan"])
def test_a_save_that_fails_on_a_lasting_thread_holds_nobody_for_ever(tmp_path, monkeypatch, fault):
    class Failing(DefaultSavePlanner):
        def create_local_plan(self):
            raise ValueError("no plan")

    state = {"t": torch.zeros(1000)}
    if fault == "no plan":
        monkeypatch.setattr("headrace.dcp._snapshot._SECONDS_TO_PLAN", 0.1)
    else:
        dcp.save(state, storage_writer=Writer(tmp_path))
    writer = Writer(tmp_path, engine=headrace.Engine(headrace.Options(snapshot_host_budget=0)))
    with ThreadPoolExecutor(1) as pool:
        saved = pool.submit(dcp.save, writer.stage(state), storage_writer=writer, planner=Failing())
        with pytest.raises(dcp.CheckpointException, match=fault):
            saved.result()
        late = pytest.raises(headrace.ArgumentError, match="has not begun to write")
        with late if fault == "no plan" else contextlib.nullcontext():
            writer.synchronize_staging()


def test_a_load_keeps_to_the_version_that_it_planned_for(path):
    class Replacing(DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            headrace.save({"other": torch.ones(1)}, path)

    saved = {"a": torch.randn(3), "b": torch.randn(3)}
    headrace.save(saved, path)
    state = {name: torch.zeros(3) for name in saved}
    dcp.load(state, storage_reader=Reader(path), planner=Replacing())
    files.assert_same(state, saved)


@pytest.mark.parametrize("place", ["drive", "bucket"])
def test_overwrite_replaces_a_checkpoint_and_leaves_nothing_of_it(place, tmp_path, request):
    bucket = place == "bucket" and request.getfixturevalue("bucket")
    folder = f"{bucket.url}/step" if bucket else tmp_path
    if not bucket:
        dcp.save({"old": torch.ones(3)}, storage_writer=dcp.FileSystemWriter(folder))
    for value, codec in enumerate([None, "ans", "zstd", None]):
        writer = Writer(folder, overwrite=True, codec=codec)
        dcp.async_save({"t": torch.full((3,), value), "n": value}, storage_writer=writer).result()
        state = _load_state_dict_from_keys(storage_reader=Reader(folder))
        assert (state["t"].tolist(), state["n"]) == ([value] * 3, value)
        manifest, shard = sorted(bucket.listed() if bucket else os.listdir(folder))
        assert manifest.endswith("headrace.json")
        assert shard.endswith(".hrpack" if codec else ".safetensors")


def test_overwrite_spares_a_model(path):
    headrace.save({"t": torch.ones(1)}, path)
    with pytest.raises(dcp.CheckpointException, match="already holds"):
        dcp.save({"t": torch.zeros(1)}, storage_writer=Writer(path.parent, overwrite=True))


def test_a_background_commit_does_not_call_into_python(tmp_path):
    calls = []

    class Watched(Writer):
        def finish(self, metadata, results):
            sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
            try:
                super().finish(metadata, results)
            finally:
                sys.setprofile(None)

    dcp.save({"t": torch.ones(1)}, storage_writer=Watched(tmp_path / "on the main thread"))
    assert "_on_progress" in calls
    calls.clear()
    dcp.async_save({"t": torch.ones(1)}, storage_writer=Watched(tmp_path / "behind")).result()
    assert calls
    assert "_on_progress" not in calls
