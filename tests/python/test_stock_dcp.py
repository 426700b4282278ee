"""Checkpoints that PyTorch's own FileSystemWriter wrote."""

import os
import pickle
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from files import assert_same
from test_torch_files import MakesFolder
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import headrace
from headrace.dcp import Reader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WHOLE = {
    "rows": torch.arange(7000.0).reshape(100, 70),
    "columns": torch.arange(900).reshape(9, 100),
    "few": torch.ones(2, 3, dtype=torch.bfloat16),
}


def save_as_ranks(folder, world=3):
    """Takes the steps of dcp.save for each rank in turn. The last rank has none of "few"."""
    tiles, plans = {}, []
    for rank in range(world):
        items = []
        for name, whole in WHOLE.items():
            dim = int(name == "columns")
            parts = whole.tensor_split(world, dim)
            corner = [0, 0]
            corner[dim] = sum(part.shape[dim] for part in parts[:rank])
            chunk = metadata.ChunkStorageMetadata(torch.Size(corner), parts[rank].shape)
            data = planner.TensorWriteData(
                chunk, metadata.TensorProperties(whole.dtype), whole.shape
            )
            index = metadata.MetadataIndex(name, corner)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
            tiles[index] = parts[rank].T.contiguous().T if rank == 1 else parts[rank].clone()
        plans.append(planner.SavePlan(items))
    plans, listing = create_default_global_save_plan(plans)
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    plans = writer.prepare_global_plan([writer.prepare_local_plan(plan) for plan in plans])
    source = types.SimpleNamespace(resolve_data=lambda item: tiles[item.index])
    writer.finish(listing, [writer.write_data(plan, source).wait() for plan in plans])
    return folder


def test_tiles_are_joined_and_a_slice_needs_only_its_files(tmp_path, device):
    loaded = headrace.load(save_as_ranks(tmp_path), device)
    assert_same(loaded, WHOLE)
    assert not loaded.report.verified
    with pytest.raises(headrace.FormatError, match="has no checksums"):
        headrace.load(tmp_path, device, verify=True)
    (tmp_path / "__2_0.distcp").unlink()
    index = slice(20, 50), slice(1, None, 3)
    part = headrace.load(tmp_path, device, names=["rows"], slices={"rows": index}, dtype="F16")
    assert_same(part, {"rows": WHOLE["rows"][index].half()})
    with pytest.raises(FileNotFoundError, match=r"__2_0\.distcp"):
        headrace.load(tmp_path, device)


def test_the_reader_restores_tensors_and_values(tmp_path, device):
    state = {
        "model": WHOLE | {"none": torch.ones(0, 2)},
        "optim": [{"step": torch.tensor(4.0), "lr": 0.5}],
    }
    dcp.save(state, checkpoint_id=tmp_path)
    model = {name: torch.zeros_like(each, device=device) for name, each in state["model"].items()}
    target = {"model": model, "optim": [{"step": torch.tensor(0.0), "lr": 0.0}]}
    dcp.load(target, storage_reader=Reader(tmp_path))
    for restored in (target, _load_state_dict_from_keys(storage_reader=Reader(tmp_path))):
        assert_same(restored["model"], state["model"])
        assert restored["optim"] == state["optim"]
    assert set(headrace.load(tmp_path, "cpu")) == {"optim.0.step", *(f"model.{n}" for n in model)}


def test_no_checkpoint_runs_code(tmp_path):
    code = MakesFolder(tmp_path / "trace")
    dcp.save({"w": WHOLE["few"], "code": code}, checkpoint_id=tmp_path)
    assert list(headrace.load(tmp_path, "cpu")) == ["w"]
    with pytest.raises(dcp.CheckpointException, match="weights-only"):
        dcp.load({"code": None}, storage_reader=Reader(tmp_path))
    listing = dcp.FileSystemReader(tmp_path).read_metadata()
    listing.planner_data = code
    (tmp_path / ".metadata").write_bytes(pickle.dumps(listing))
    with pytest.raises(headrace.FormatError, match=r"\.metadata: .*make_folder"):
        headrace.load(tmp_path, "cpu")
    assert not (tmp_path / "trace").exists()


def edit(change):
    def apply(folder):
        listing = dcp.FileSystemReader(folder).read_metadata()
        change(listing, next(iter(listing.storage_data.values())))
        (folder / ".metadata").write_bytes(pickle.dumps(listing))

    return apply


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "no .metadata"),
        (lambda folder: os.truncate(folder / ".metadata", 900), "is truncated"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 900), "distcp: is truncated"),
        (
            edit(lambda listing, _: listing.state_dict_metadata["rows"].chunks.pop()),
            "no piece holds",
        ),
        (
            edit(lambda _, item: setattr(item, "relative_path", "../x")),
            "outside the index's folder",
        ),
        (edit(lambda _, item: setattr(item, "transform_descriptors", ["zstd"])), "an extension"),
        (
            edit(
                lambda listing, _: setattr(
                    listing.state_dict_metadata["few"].properties, "dtype", torch.half
                )
            ),
            "from different saves",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, cause):
    damage(save_as_ranks(tmp_path))
    with pytest.raises(headrace.Error, match=cause):
        headrace.load(tmp_path, "cpu")


def test_from_servers_after_a_copy(web, bucket, run):
    assert run("cp", save_as_ranks(web.folder / "step"), f"{bucket.url}/step").returncode == 0
    for url in (f"{web.url}/step", f"{bucket.url}/step"):
        assert_same(headrace.load(url, "cpu"), WHOLE)


def test_one_file_points_to_its_folder(tmp_path):
    with pytest.raises(headrace.FormatError, match="DCP checkpoint; give the folder"):
        headrace.load(save_as_ranks(tmp_path) / "__0_0.distcp", "cpu")


def test_only_asking_for_an_unreadable_tensor_fails(tmp_path):
    whole = WHOLE["rows"]
    bad = {"wide": whole.cdouble(), "conj": whole.cfloat().conj()}
    dcp.save({"a": whole, **bad, "z": whole + 1}, checkpoint_id=tmp_path)
    assert_same(headrace.load(tmp_path, "cpu", names="?"), {"a": whole, "z": whole + 1})
    state = {"z": torch.zeros_like(whole)}
    dcp.load(state, storage_reader=Reader(tmp_path))
    assert_same(state, {"z": whole + 1})
    for name, cause in (("wide", "complex128"), ("conj", "conj or neg bit")):
        with pytest.raises(headrace.FormatError, match=f"'{name}' has the .*{cause}"):
            headrace.load(tmp_path, "cpu", names=name)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("place", ["drive", "server"])
def test_tensors_of_another_save_do_not_join_the_values_that_were_read(web, place):
    class SavesAgain(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            dcp.save({"step": 2, "a": torch.full([9], 2)}, checkpoint_id=web.folder / "step")
            return super().resolve_tensor(item)

    dcp.save(state := {"step": 1, "a": torch.full([9], 1)}, checkpoint_id=web.folder / "step")
    reader = Reader(f"{web.folder if place == 'drive' else web.url}/step")
    with pytest.raises(dcp.CheckpointException, match="saved again"):
        dcp.load(state, storage_reader=reader, planner=SavesAgain())
