"""safetensors and torch.load under headrace.enable(), beside the originals."""

import collections
import gzip
import io
import os
import pathlib
import pickle
import zipfile

import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from hooks import enabled, like_stock

import headrace

ROWS = 1 << 12
ALL_DTYPES = (
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool float8_e4m3fn float8_e5m2 "
    "float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 complex64 uint16 uint32 uint64"
)


def weights():
    torch.manual_seed(0)
    return {
        "large": torch.randn(ROWS, 256),
        "half": torch.randn(3, 5).half(),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
    }


SIZE = sum(each.nbytes for each in weights().values())


@pytest.fixture(params=["stock", "checksums"])
def saved(request, path):
    save = safetensors.torch.save_file if request.param == "stock" else headrace.torch.save_file
    save(weights(), path, {"format": "pt"})
    return path


def damage(path):
    """Flips a bit in the last row of "large"."""
    content = bytearray(path.read_bytes())
    content[content.index(weights()["large"][-1].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def test_load_file_gives_what_safetensors_gives(saved, device):
    counts = like_stock(lambda: safetensors.torch.load_file(saved, device))
    assert (counts.served, counts.unserved_calls) == ({"safetensors": SIZE}, {})


def test_safe_open_gives_what_safetensors_gives(saved, device):
    def read():
        with safetensors.safe_open(saved, "pt", device) as file:
            assert isinstance(file, safetensors.safe_open)
            large = file.get_slice("large")
            tensors = [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118
            tensors += [large[index] for index in (..., 3, slice(5, 9), (slice(None), slice(2, 9)))]
            return file.keys(), file.offset_keys(), large.get_shape(), tensors, large[-2:]

    assert like_stock(read).served["safetensors"] >= SIZE
    with enabled(), safetensors.safe_open(saved, "pt", device) as file:
        assert file.metadata() == {"format": "pt"}


def test_an_open_file_stays_the_same_when_another_takes_its_name(saved, device):
    with enabled(), safetensors.safe_open(saved, "pt", device) as file:
        headrace.save({"large": torch.zeros(3)}, saved)
        assert torch.equal(file.get_tensor("large").cpu(), weights()["large"])


def test_other_frameworks_and_backends_are_counted(saved):
    def one_at_a_time():
        with safetensors.safe_open(saved, "pt", backend="pread") as file:
            return [file.get_tensor(name) for name in file.offset_keys()]

    for load in (
        lambda: safetensors.numpy.load_file(saved),
        one_at_a_time,
    ):
        assert like_stock(load).unserved == {"arguments": SIZE}


def test_a_file_that_must_not_be_mapped_is_read_by_the_engine(saved, device):
    counts = like_stock(lambda: safetensors.torch.load_file(saved, device, backend="pread"))
    assert (counts.served, counts.unserved_calls) == ({"safetensors": SIZE}, {})
    assert "mapped" not in counts.routes


def test_errors_are_those_of_safetensors(saved, device, tmp_path):
    def after_closing():
        with safetensors.safe_open(saved, "pt", device) as file:
            pass
        return file.get_tensor("half")

    (cut := tmp_path / "cut.safetensors").write_bytes(saved.read_bytes()[:-9])
    for work in (
        after_closing,
        lambda: safetensors.torch.load_file(tmp_path / "absent", device),
        lambda: safetensors.torch.load_file(tmp_path, device),
        lambda: safetensors.torch.load_file(cut, device),
        lambda: safetensors.torch.load_file(saved, "cuda:99"),
        lambda: safetensors.safe_open(saved, "abacus"),
        lambda: safetensors.safe_open(saved, "pt", device).get_tensor("absent"),
        lambda: safetensors.safe_open(saved, "pt", device).get_slice("absent"),
        lambda: safetensors.safe_open(saved, "pt", device).get_slice("half")[7],
    ):
        assert like_stock(work).raised


def test_damage_is_raised_at_the_bytes_that_it_touches(path, device):
    headrace.save(weights(), path)
    damage(path)
    with enabled():
        file = safetensors.safe_open(path, "pt", device)
        for read in (
            lambda: file.get_tensor("large"),
            lambda: file.get_slice("large")[...],
            lambda: file.get_slice("large")[-1],
            lambda: safetensors.torch.load_file(path, device),
            lambda: safetensors.numpy.load_file(path),
        ):
            with pytest.raises(safetensors.SafetensorError, match="is damaged"):
                read()
        for name in ("scalar", "half"):
            assert torch.equal(file.get_tensor(name).cpu(), weights()[name])
        assert torch.equal(file.get_slice("large")[:9].cpu(), weights()["large"][:9])


def test_damage_to_a_neighbour_does_not_fail_a_tensor(path):
    tensors = {f"{number:02}": torch.full((99,), float(number)) for number in range(20)}
    headrace.save(tensors, path)
    path.write_bytes(path.read_bytes().replace(tensors["09"].numpy().tobytes(), bytes(396)))
    failed = []
    with enabled(), safetensors.safe_open(path, "pt") as file:
        for name in tensors:
            try:
                assert torch.equal(file.get_tensor(name), tensors[name])
            except headrace.ChecksumError:
                failed.append(name)
    assert failed == ["09"]


def test_a_packed_file_stands_in_for_its_plain_one(path, device):
    packed = path.with_name(path.name + ".hrpack")
    headrace.save(weights(), packed, codec="ans", metadata={"a": "b"})
    with enabled() as counts:
        for name in (path, packed):
            loaded = safetensors.torch.load_file(name, device)
            assert type(loaded) is dict
            assert all(torch.equal(loaded[k], v.to(device)) for k, v in weights().items())
        with safetensors.safe_open(path, "pt", device) as file:
            assert (file.keys(), file.metadata()) == (sorted(weights()), {"a": "b"})
            assert torch.equal(file.get_slice("large")[7].cpu(), weights()["large"][7])
        assert not os.path.exists(path)
    assert counts.served["safetensors"] == 2 * SIZE + 1024
    with pytest.raises(FileNotFoundError):
        safetensors.torch.load_file(path)


def test_a_load_to_the_cpu_takes_no_anonymous_memory(path):
    def anonymous():
        status = pathlib.Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    headrace.save({"a": torch.ones(256 << 20, dtype=torch.uint8)}, path)
    with enabled():
        safetensors.torch.load_file(path)  # starts the engine, whose slots are bounded
        before = anonymous()
        loaded = safetensors.torch.load_file(path)
        assert loaded["a"].min() == 1
        assert anonymous() - before < 64 << 20


@pytest.mark.parametrize("metadata", [None, {"é\n": '"\x7f'}])
def test_save_file_writes_the_bytes_that_safetensors_writes(path, device, metadata):
    torch.manual_seed(0)
    tensors = {
        name[::-1]: torch.randint(2, (3, 16), dtype=torch.uint8, device=device).view(
            getattr(torch, name)
        )
        for name in ALL_DTYPES.split()
    }
    tensors |= weights() | dict(zip("ba", torch.arange(8, device=device).split(4), strict=True))
    index = path.with_name(path.name + ".index.json")

    def save():
        index.write_text("{}")
        safetensors.torch.save_file(tensors, path, metadata)
        return path.read_bytes(), path.stat().st_mode, sorted(os.listdir(path.parent))

    counts = like_stock(save)
    assert not counts.raised
    assert counts.served == {"safetensors": sum(each.nbytes for each in tensors.values())}


def test_save_file_leaves_to_safetensors_what_that_refuses(path):
    one = torch.ones(4, 4)
    for arguments in (
        ({"a": one, "b": one[1:]}, path),
        ({"a": one, "b": one}, path),
        ({"a": torch.nn.Parameter(one), "b": one.view(torch.int32)[3]}, path),
        ({"a": one.T}, path),
        ({"a": one[:, ::2]}, path),
        ({"a": one[:, :2], "b": one[:, 2:]}, path),
        ({"a": one[0].expand(4, 4)}, path),
        ({"a": one.to_sparse()}, path),
        ({"a": one.to(torch.complex128)}, path),
        ({"a": one.to("meta")}, path),
        ({"a": 1}, path),
        ([one], path),
        ({"a": one}, path, {"key": 1}),
        ({"a": one}, path.parent),
    ):
        counts = like_stock(lambda given=arguments: safetensors.torch.save_file(*given))
        assert counts.raised
        assert sum(counts.unserved_calls.values()) == 1
    assert not path.exists()
    with enabled():
        headrace.torch.save_file({"a": one, "b": one.T}, path)
    assert headrace.torch.load_file(path).keys() == {"a", "b"}


def test_models_are_saved_and_loaded(path, device):
    def round_trip():
        torch.manual_seed(0)
        one, other = (torch.nn.Linear(9, 9, device=device) for _ in range(2))
        safetensors.torch.save_model(one, path)
        missing, unexpected = safetensors.torch.load_model(other, path, device=device)
        return sorted(missing), unexpected, other.state_dict()

    assert like_stock(round_trip).served == {"safetensors": 2 * 360}


def state(device):
    large = weights()["large"].to(device)
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)).to(device)
    return {
        "views": [large, large.T, large[5:9, ::2]],
        "parameter": torch.nn.Parameter(large + 1),
        "on the host": weights()["large"] + 2,
        "sparse": large.relu().to_sparse(),
        "conjugate": torch.ones(3, dtype=torch.complex64, device=device).conj(),
        "module": network.state_dict(),
        "empty": torch.empty(0, device=device),
        "step": 7,
    }


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("saved_from", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_torch_load_gives_what_pytorch_gives(path, saved_from, device, mmap):
    torch.save(state(saved_from), path := path.with_suffix(".pt"))

    def load(map_location):
        loaded = torch.load(path, map_location, mmap=mmap)
        storages = {view.untyped_storage().data_ptr() for view in loaded["views"]}
        return loaded, len(storages)

    for map_location in (
        None,
        device,
        device.partition(":")[0],
        torch.device(device),
        {saved_from: device},
        lambda storage, location: storage,
    ):
        counts = like_stock(lambda map_location=map_location: load(map_location))
        assert not counts.raised
        assert counts.served["torch_load"] >= 3 * ROWS * 1024
        assert counts.unserved.keys() <= {"small"}


def test_a_loaded_tensor_does_not_depend_on_its_file(tmp_path):
    torch.save(weights(), path := tmp_path / "a.pt")
    with enabled() as counts, path.open("rb") as file:
        loaded = torch.load(file)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(loaded["large"], weights()["large"])
    assert counts.served == {"torch_load": ROWS * 1024}


class Doubling:
    def __init__(self):
        self.tensor = weights()["large"]

    def __setstate__(self, state):
        self.tensor = 2 * state["tensor"]


def test_torch_load_keeps_its_rules_and_unpickling_sees_whole_tensors(tmp_path):
    torch.save(Doubling(), path := tmp_path / "a.pt")
    assert like_stock(lambda: torch.load(path)).raised is pickle.UnpicklingError
    assert like_stock(lambda: torch.load(path, weights_only=False).tensor).served
    assert not like_stock(lambda: torch.load(path, "meta", weights_only=False).tensor.shape).served
    assert like_stock(lambda: torch.load(path, "cuda:99", weights_only=False)).raised


def test_torch_load_leaves_other_sources_to_pytorch(tmp_path, device):
    def rezipped(name, compression, change=lambda member, content: content):
        with (
            zipfile.ZipFile(plain) as old,
            zipfile.ZipFile(tmp_path / name, "w", compression, compresslevel=1) as new,
        ):
            for member in old.namelist():
                new.writestr(member, change(member, old.read(member)))
        return tmp_path / name

    torch.save(collections.OrderedDict(large=weights()["large"]), plain := tmp_path / "a.pt")
    torch.save(weights(), old := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "a.gz").write_bytes(gzip.compress(plain.read_bytes(), 0))
    deflated = rezipped("deflated", zipfile.ZIP_DEFLATED)
    big = rezipped("big", zipfile.ZIP_STORED, lambda m, c: b"big" if "byteorder" in m else c)
    for source in (
        lambda: old,
        lambda: deflated,
        lambda: big,
        lambda: io.BytesIO(plain.read_bytes()),
        lambda: gzip.open(tmp_path / "a.gz"),  # noqa: SIM115
    ):
        counts = like_stock(lambda source=source: torch.load(source(), device, weights_only=False))
        assert not counts.raised
        assert "torch_load" not in counts.served
        assert counts.unserved_calls == {"file": 1}
    short = rezipped("short", zipfile.ZIP_STORED, lambda m, c: c[:-4] if "data/" in m else c)
    assert like_stock(lambda: torch.load(short, device)).raised


def test_other_users_of_the_zip_reader_get_real_storages(tmp_path):
    torch.save(torch.ones(ROWS * 256), path := tmp_path / "a.pt")
    with enabled(), path.open("rb") as file, torch.serialization._open_zipfile_reader(file) as zip:
        tensor = zip.get_storage_from_record("data/0", ROWS * 1024, torch.UntypedStorage)
    assert tensor.device.type == "cpu"
