"""Which step a run resumes, and which steps it keeps, on a drive and in a bucket."""

import shutil
import subprocess
import urllib.parse
import warnings

import numpy
import pytest
from servers import when

import headrace

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Place:
    """The files of a run, by their names below its folder."""

    def run(self, keep=None):
        return headrace.Checkpoints(self.location, keep)

    def save(self, *steps, keep=None):
        for step in steps:
            self.run(keep).save(step, {"w": numpy.full(4, step)}).result()

    def restore(self, step=None):
        restored = self.run().restore(state := {}, step)
        assert state["w"].tolist() == [restored.step] * 4
        return restored.step

    def shards(self, step):
        folder = f"step-{step:09}/"
        return [n for n in self.names() if n.startswith(folder) and n.endswith(".safetensors")]

    def damage(self, step):
        (name,) = self.shards(step)
        self.put(name, self.get(name)[:-1] + b"\x55")


class Drive(Place):
    def __init__(self, folder):
        self.location = folder

    def names(self):
        files = (path for path in self.location.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.location)) for path in files)

    def get(self, name):
        return (self.location / name).read_bytes()

    def put(self, name, data):
        (self.location / name).parent.mkdir(parents=True, exist_ok=True)
        (self.location / name).write_bytes(data)

    def remove(self, name):
        (self.location / name).unlink()


class InBucket(Place):
    """The server's clock is far ahead, so every object is old enough to be swept."""

    def __init__(self, bucket, gateway):
        self.bucket, self.location = bucket, f"{bucket.url}/run"

        def much_later(request):
            request.date_time_string = lambda: "Mon, 25 Dec 2124 00:00:00 GMT"

        gateway.script = much_later

    def names(self):
        return [name.removeprefix("run/") for name in self.bucket.listed()]

    def get(self, name):
        return self.bucket.get(f"run/{name}")

    def put(self, name, data):
        self.bucket.put(f"run/{name}", data)

    def remove(self, name):
        self.bucket.client.delete_object(Bucket=self.bucket.name, Key=f"run/{name}")


@pytest.fixture(params=["drive", "bucket"])
def place(request, tmp_path):
    if request.param == "drive":
        return Drive(tmp_path / "run")
    return InBucket(*map(request.getfixturevalue, ("bucket", "gateway")))


def manifest(step):
    return f"step-{step:09}/headrace.json"


def test_a_rollback_resumes_the_new_branch_and_names_the_stale_steps(place):
    place.save(100, 200, 300, 110)
    with pytest.warns(UserWarning, match="rolled back.*step-000000300.*step-000000200"):
        assert place.restore() == 110
    assert (place.run().steps(), place.restore(300)) == ([100, 110, 200, 300], 300)
    place.save(400)
    assert place.restore() == 400


def test_damage_after_a_rollback_never_leads_to_a_stale_step(place):
    place.save(100, 200, 300, 250)
    place.save(110)
    place.damage(110)
    with pytest.warns(UserWarning, match="Step 110 was passed over|rolled back"):
        assert place.restore() == 100
    place.damage(100)
    with pytest.raises(headrace.ChecksumError, match=r"000110.*before the rollback.*000300"):
        place.restore()


@pytest.mark.parametrize("lost", [["manifest"], ["shard"], ["shard", "manifest's text"]])
def test_the_last_commit_is_reported_whichever_file_it_loses(place, lost):
    place.save(1, 9, 5)
    place.remove(manifest(5) if "manifest" in lost else place.shards(5)[0])
    if "manifest's text" in lost:
        place.put(manifest(5), b"")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = place.restore()
    # With both files gone, nothing shows that the run was rolled back.
    assert step == (1 if len(lost) == 1 else 9)
    assert "Step 5 was passed over" in str(caught[0].message)


@pytest.mark.parametrize("how", ["cp -r", "cp", "pack"])
def test_a_copy_keeps_the_commit_order(how, command, tmp_path):
    original, copy = Drive(tmp_path / "run"), Drive(tmp_path / "copy")
    original.save(1, 3, 2)
    if how == "cp -r":
        for name in original.names():
            copy.put(name, original.get(name))
    else:
        subprocess.run([command, how, original.location, copy.location], check=True)
    with pytest.warns(UserWarning, match="rolled back"):
        assert copy.restore() == 2


def test_a_step_from_a_clock_that_is_ahead_does_not_outrank_later_saves(tmp_path):
    place = Drive(tmp_path)
    place.save(7)
    future = "step-000000008/state-9000000000000-0123456789ab-00001-of-00001.safetensors"
    place.put(future, place.get(place.shards(7)[0]))
    place.save(3)
    with pytest.warns(UserWarning, match="rolled back"):
        assert place.restore() == 3
    assert "/state-9000000000001-" in place.shards(3)[0]


def test_keep_after_a_rollback_counts_only_the_current_branch(place):
    place.save(100, 200, 300, 110, keep=3)
    assert place.run().steps() == [100, 110, 200, 300]
    place.save(250, keep=3)
    assert place.run().steps() == [100, 110, 200, 250, 300]
    place.save(260, keep=3)
    assert place.run().steps() == [110, 250, 260, 300]
    place.save(310, keep=3)
    assert (place.run().steps(), len(place.names())) == ([250, 260, 310], 6)


def test_a_step_that_lost_its_manifest_is_reported_and_never_removed(place):
    place.save(1, 2)
    text, shards = place.get(manifest(2)), place.shards(2)
    place.remove(manifest(2))
    with pytest.warns(UserWarning, match="Step 2 was passed over.*lost its manifest"):
        assert place.restore() == 1
    place.save(3, keep=2)
    assert place.run().steps() == [1, 3]
    place.save(4, 5, keep=2)
    assert (place.shards(2), place.restore()) == (shards, 5)
    place.put(manifest(2), text)
    assert place.restore(2) == 2


def test_a_killed_save_is_swept_but_not_the_lost_step_beside_it(place):
    place.save(1, 2)
    place.remove(manifest(2))
    before, data = place.names(), place.get(place.shards(2)[0])
    for step in (2, 3):
        stem = f"step-{step:09}/state-5-0123456789ab"
        place.put(f"{stem}.uncommitted", b"")
        place.put(f"{stem}-00001-of-00001.safetensors", data)
    with pytest.warns(UserWarning, match="Step 2 was passed over") as caught:
        assert (place.restore(), len(caught)) == (1, 1)
    place.save(4)
    assert place.names() == [*before, manifest(4), *place.shards(4)]


def test_an_intact_shard_of_the_first_layout_is_kept_and_an_unfinished_one_is_not(place):
    place.save(1)
    old = "step-{:09}/state-0123456789ab-00001-of-00001.safetensors".format
    place.put(old(2), place.get(place.shards(1)[0]))
    place.put(old(3), bytes(8192))
    place.save(4)
    assert (place.shards(2), place.shards(3)) == ([old(2)], [])


def test_a_first_save_that_dies_before_its_manifest_leaves_a_fresh_run(bucket, gateway):
    place = InBucket(bucket, gateway)
    later = gateway.script
    gateway.script = when(
        lambda r: r.command == "DELETE" or r.path.endswith(".json"), lambda r: r.answer(403)
    )
    with pytest.raises(headrace.StorageError, match="403"):
        place.save(1)
    gateway.script = later
    assert (len(place.shards(1)), place.run().restore({})) == (1, None)
    place.save(2)
    assert place.names() == [manifest(2), *place.shards(2)]


def test_keep_does_not_count_a_step_that_a_restore_found_damaged(place):
    place.save(1, 2, 3)
    place.damage(3)
    with pytest.warns(UserWarning, match="Step 3 was passed over"):
        assert place.restore() == 2
    place.save(4, keep=3)
    assert place.run().steps() == [1, 2, 3, 4]
    place.save(5, keep=3)
    assert place.run().steps() == [2, 3, 4, 5]
    place.save(6, keep=3)
    assert (place.run().steps(), len(place.names())) == ([4, 5, 6], 6)


@pytest.mark.parametrize("fault", ["no shard", "short shard", "bad manifest"])
def test_keep_does_not_count_a_step_whose_headers_show_damage(place, fault):
    place.save(1, 2)
    (shard,) = place.shards(2)
    name = manifest(2) if fault == "bad manifest" else shard
    place.remove(name) if fault == "no shard" else place.put(name, place.get(name)[:-1])
    place.save(3, keep=2)
    assert place.restore(1) == 1
    place.save(4, keep=2)
    assert (place.run().steps(), len(place.names())) == ([3, 4], 4)


@pytest.mark.parametrize("repair", ["from a copy", "by a save"])
def test_a_repaired_step_counts_again(place, repair):
    place.save(1, 2)
    sound = place.get(shard := place.shards(2)[0])
    place.damage(2)
    with pytest.raises(headrace.ChecksumError):
        place.restore(2)
    place.put(shard, sound) if repair == "from a copy" else place.save(2)
    assert place.restore() == 2
    place.save(3, keep=2)
    assert (place.run().steps(), len(place.names())) == ([2, 3], 4)


@pytest.mark.parametrize(
    "name",
    [
        "last.ckpt",
        "model.safetensors",
        "checkpoint-500/rng",
        "global_step10/mp_rank_00_model_states.pt",
        "step-100/__0_0.distcp",
        "step-000000100/weights.pt",
        "lightning_logs/version_0/checkpoints/epoch=1-step=5.ckpt",
        "out/pytorch_model.bin",
        "100/_CHECKPOINT_METADATA",
        "inner/step-000000001/headrace.json",
    ],
)
def test_a_folder_with_other_checkpoints_does_not_start_afresh(place, name):
    place.put(name, b"x")
    with pytest.raises(headrace.Error, match=name.split("/")[0]):
        place.run().restore({})


def test_a_folder_with_logs_and_data_starts_afresh(place):
    assert place.run().restore({}) is None
    for name in ("config.yaml", "logs/events.out.1", "train.bin", "step_5.png", ".venv/a.pth"):
        place.put(name, b"x")
    assert place.run().restore({}) is None


def test_one_step_or_one_file_is_not_a_run(place):
    place.save(1)
    with pytest.raises(headrace.FormatError, match="is one step"):
        headrace.Checkpoints(f"{place.location}/step-000000001").restore({})
    with pytest.raises(headrace.Error, match=r"headrace\.json"):
        headrace.Checkpoints(f"{place.location}/{manifest(1)}").restore({})
    place.remove(manifest(1))
    with pytest.raises(headrace.NotFoundError, match="lost its manifest"):
        place.restore()


@pytest.mark.parametrize("below", ["run", "a/b/run/"])
@pytest.mark.parametrize("cause", ["not a folder", "a link to no folder"])
def test_a_run_that_no_save_could_make_does_not_start_afresh(tmp_path, below, cause):
    blocker = tmp_path / "blocker"
    blocker.touch() if cause == "not a folder" else blocker.symlink_to(tmp_path / "unmounted")
    run = headrace.Checkpoints(f"{blocker}/{below}")
    for call in (lambda: run.restore({}), run.steps):
        with pytest.raises(headrace.StorageError, match=f"blocker is {cause}"):
            call()
    (tmp_path / "linked").symlink_to(tmp_path)
    assert headrace.Checkpoints(f"{tmp_path}/linked/{below}").restore({}) is None


def test_a_later_checkpoint_of_another_tool_is_named(place):
    place.save(10)
    place.put("checkpoint-5/model.pt", b"x")
    assert place.restore() == 10
    place.put("checkpoint-20/model.pt", b"x")
    with pytest.warns(UserWarning, match="also holds 'checkpoint-20'"):
        assert place.restore() == 10


def test_a_step_whose_files_were_purged_is_reported(tmp_path):
    place = Drive(tmp_path)
    place.save(1, 2)
    for name in (manifest(2), *place.shards(2)):
        place.remove(name)
    with pytest.warns(UserWarning, match="Step 2 was passed over"):
        assert place.restore() == 1
    shutil.rmtree(tmp_path / "step-000000001")
    with pytest.raises(headrace.NotFoundError, match="step-000000002"):
        place.restore()


def test_a_save_and_a_restore_make_no_request_for_each_step(bucket, gateway):
    place = InBucket(bucket, gateway)

    def requests(step):
        gateway.seen.clear()
        place.save(step)
        assert place.restore() == place.run().steps()[-1] == step
        return len(gateway.seen)

    first = requests(1)
    place.save(*range(2, 12))
    assert requests(12) == first


def test_most_saves_to_a_long_run_do_not_list_it(bucket, gateway):
    place = InBucket(bucket, gateway)
    for step in range(64):
        place.put(f"step-{step:09}/notes.txt", b"")
    place.put("step-000000001/state-9000000000000-0123456789ab.damaged", b"")
    listings = []
    for step in (100, 101, 101, 99, 102, 103):
        gateway.seen.clear()
        place.save(step)
        queries = [urllib.parse.parse_qs(each.path.partition("?")[2]) for each in gateway.seen]
        listings.append(sum(query.get("prefix") == ["run/"] for query in queries))
    assert listings == [1, 0, 0, 0, 0, 1]
    assert [name.split("-")[2] for name in place.shards(101) + place.shards(99)] == [
        "9000000000003",
        "9000000000004",
    ]
