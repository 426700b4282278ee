"""Real libraries load the same bits with Headrace as without it, and Headrace serves the bytes.

With pytest's option -s, this file prints a Markdown table. A cell has the share of the stored bytes
that the hooks served, and in brackets the share that the engine read or copied, not just mapped.
"""

import collections
import functools
import gc
import importlib
import pathlib
import sys
import types
import unittest.mock
import zipfile

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers.dynamic_module_utils
from accelerate.utils import align_module_device
from hooks import enabled, facts_of
from library_cases import CASES, decoder
from servers import engine

import headrace
import headrace.transformers
from headrace import _native
from headrace._hooks import copies, serving, torch_load

Way = collections.namedtuple("Way", "name is_packed is_headraces_call is_remote")
WAYS = [
    Way("enable", False, False, False),
    Way("enable, packed", True, False, False),
    Way("from_pretrained", False, True, False),
    Way("from_pretrained, packed at a URL", True, True, True),
]


def applies(way, case):
    if way.is_remote and case.offloads:
        return False  # from_pretrained refuses that, as test_transformers.py shows
    return (case.finds_packed_files or way.is_remote or not way.is_packed) and (
        case.is_transformers or not way.is_headraces_call
    )


@pytest.fixture(scope="module")
def table():
    rows = collections.defaultdict(dict)
    yield rows
    print("\n\n| case | device |", " | ".join(way.name for way in WAYS), "|")
    print("|---" * (2 + len(WAYS)) + "|")
    for (name, device), cells in sorted(rows.items(), key=lambda row: row[0][1]):
        print(f"| {name} | {device} |", " | ".join(cells.get(way, "") for way in WAYS), "|")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """What the tests of one case share."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More threads only spin, on models of this size.
    yield types.SimpleNamespace(folder=tmp_path_factory.mktemp("matrix"), stock={})
    torch.set_num_threads(threads)
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _tiny_and_offline(made, monkeypatch):
    gc.freeze()  # accelerate collects after each shard, which is slow with so many modules.
    monkeypatch.setattr(serving, "MIN_BYTES_TO_START", 0)
    monkeypatch.setattr(copies, "MIN_BYTES", 1 << 10)
    monkeypatch.setattr(torch_load, "_MIN_HOST_BYTES", 1)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    modules = str(made.folder / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)


def stored_bytes(folder):
    total = 0
    for path in folder.rglob("*"):
        if path.suffix == ".safetensors":
            total += sum(each.nbytes for each in safetensors.torch.load_file(path).values())
        elif path.suffix in (".bin", ".ckpt"):
            with zipfile.ZipFile(path) as file:
                total += sum(each.file_size for each in file.filelist if "/data/" in each.filename)
    return total


def model_in(loaded):
    return (
        loaded
        if isinstance(loaded, torch.nn.Module)
        else getattr(loaded, "unet", None) or loaded.model
    )


def observe(case, device, from_pretrained):
    """Loads a case from the current folder, and gives all that is compared."""
    loaded = case.load(device, from_pretrained) if case.is_transformers else case.load(device)
    model, facts, first_names = model_in(loaded), {}, {}
    for name, each in model.named_parameters(remove_duplicate=False):
        facts[f"tie of {name}"] = first_names.setdefault(each, name)
    for name, module in model.named_modules():
        facts[f"module {name}"] = type(module).__name__, module.training
        with align_module_device(module):  # reads what was offloaded
            own = dict(module.named_parameters(recurse=False))
            own |= dict(module.named_buffers(recurse=False))
            if hasattr(own.get("weight"), "quant_state"):  # bitsandbytes' scales are neither
                own |= {f"saved {key}": each for key, each in module.state_dict().items()}
            facts |= {f"{name}.{key}": facts_of(each) for key, each in own.items()}
    with torch.no_grad():
        output = case.forward(loaded, device)
    assert not isinstance(output, torch.Tensor) or output.isfinite().all()
    return facts | {"output": facts_of(output)}


def stock_call(kind, source, **arguments):
    return kind.from_pretrained(source, **arguments)


def call_at(url, kind, source, **arguments):
    return headrace.transformers.from_pretrained(
        kind, f"{url}/{source}/", engine=engine(), **arguments
    )


@pytest.mark.parametrize(
    ("case", "way"),
    [(case, way) for case in CASES for way in WAYS if applies(way, case)],
    ids=lambda each: each.name,
)
def test_a_library_loads_the_same_bits(case, way, device, made, table, run, monkeypatch, request):
    for library in case.needs:  # Only a GPU node may lack one.
        (pytest.importorskip if torch.cuda.is_available() else importlib.import_module)(library)
    plain, packed = (made.folder / case.name / each for each in ("plain", "packed"))
    plain.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(plain)
    if not any(plain.iterdir()):
        torch.manual_seed(0)
        case.save()
    if (case.name, device) not in made.stock:
        made.stock[case.name, device] = stored_bytes(plain), observe(case, device, stock_call)
    stored, wanted = made.stock[case.name, device]
    if way.is_packed and case.finds_packed_files:
        assert packed.exists() or run("pack", plain, packed).returncode == 0
        assert not any(packed.rglob("*.safetensors"))
        monkeypatch.chdir(packed)

    spy = unittest.mock.Mock(wraps=_native.count_mapped)
    monkeypatch.setattr(_native, "count_mapped", spy)
    before = collections.Counter(headrace.stats().served)
    if way.is_remote:
        web = request.getfixturevalue("web")
        (web.folder / "case").symlink_to(pathlib.Path.cwd())
        got = observe(case, device, functools.partial(call_at, f"{web.url}/case"))
    elif way.is_headraces_call:  # which works without `enable`, as its model must afterwards
        got = observe(case, device, headrace.transformers.from_pretrained)
    else:
        with enabled():
            got = observe(case, device, stock_call)
    served = collections.Counter(headrace.stats().served) - before
    assert list(got) == list(wanted)
    different = [name for name in wanted if got[name] != wanted[name]]
    assert not different

    read = served["safetensors"] + served["torch_load"]
    moved = served.total() - sum(call.args[1] for call in spy.call_args_list)
    # The engine counts what it delivers, and a mapped tensor is converted only later.
    converted = stored * case.converted_size
    share = read / (converted if way.is_packed or way.is_headraces_call else stored)
    table[case.name, device][way] = f"{share:.0%} ({moved / converted:.0%})"
    if case.offloads:  # An offloaded layer is read at each use, but not always by the load.
        assert share > 0.6, served
    else:  # The engine reads a storage of a .bin file once for each of its names.
        assert share >= 1 if way.is_remote else share == 1, served
    if way.is_packed:
        assert moved >= read, served
    elif device != "cpu":  # Tensors under 1 KiB, and some conversions, are left to PyTorch.
        assert moved > converted / 2, served


def test_disable_mmap_does_not_bypass_the_engine(web, device):
    (saved := decoder()).save_pretrained(web.folder / "model")
    model = call_at(web.url, type(saved), "model", device=device, disable_mmap=True)
    assert facts_of(model.lm_head.weight) == facts_of(saved.to(device).lm_head.weight)
    assert model.headrace_report.bytes == stored_bytes(web.folder)
