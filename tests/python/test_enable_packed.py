"""Under headrace.enable(), each way in which a library looks for weights finds a packed file."""

import logging
import pathlib
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from files import assert_same
from hooks import enabled, like_stock
from library_cases import decoder, save_encoder

import headrace
from headrace.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:.* also holds")


def pack(folder):
    for plain in list(folder.rglob("*.safetensors")):
        with safetensors.safe_open(plain, "pt") as file:
            headrace.save(
                file.get_tensors(), f"{plain}.hrpack", codec="lz4", metadata=file.metadata()
            )
        plain.unlink(missing_ok=True)


def test_timm_finds_it_by_name_and_in_a_folder(tmp_path):
    timm = pytest.importorskip("timm")

    def check(name, **given):
        assert_same(timm.create_model(name, **given).state_dict(), model.state_dict())

    model, path = timm.create_model("test_resnet"), tmp_path / "model.safetensors"
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    pack(tmp_path)
    newer = timm.create_model("test_resnet")
    with enabled():
        torch.save(newer.state_dict(), tmp_path / "model.pth")
        check("test_resnet", checkpoint_path=path)
        check("test_resnet", pretrained=True, pretrained_cfg_overlay={"file": str(path)})
        loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
        assert_same(loaded.state_dict(), newer.state_dict())  # as without Headrace
        (tmp_path / "model.pth").unlink()
        (tmp_path / "model.safetensors.hrpack").rename(tmp_path / "best.safetensors.hrpack")
        check(f"local-dir:{tmp_path}", pretrained=True)
    with pytest.raises(RuntimeError, match="No suitable checkpoints"):
        check(f"local-dir:{tmp_path}", pretrained=True)


def test_accelerate_finds_a_whole_model_and_a_state(tmp_path, monkeypatch):
    monkeypatch.setattr(
        accelerate.checkpointing, "logger", logging.getLogger()
    )  # its own needs a state
    saved, loaded = ([torch.nn.Linear(3, 3) for _ in range(2)] for _ in range(2))
    for name, model in zip(("model", "model_1"), saved, strict=True):
        safetensors.torch.save_model(model, tmp_path / f"{name}.safetensors", {"format": "pt"})
    pack(tmp_path)
    with enabled():
        accelerate.load_checkpoint_in_model(loaded[1], tmp_path)
        assert_same(loaded[1].state_dict(), saved[0].state_dict())
        accelerate.checkpointing.load_accelerator_state(
            tmp_path, loaded, [], [], [], 0, None, "cpu"
        )
        path = pickle.loads(pickle.dumps(accelerate.checkpointing.Path(tmp_path)))
    assert type(path) is pathlib.PosixPath
    for one, other in zip(loaded, saved, strict=True):
        assert_same(one.state_dict(), other.state_dict())


def test_diffusers_finds_a_single_file_and_a_lora(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders import single_file_utils

    tensors = {"unet.conv_in.lora_A.weight": torch.randn(2, 3)}
    safetensors.torch.save_file(tensors, path := tmp_path / "style.safetensors", {"format": "pt"})
    pack(tmp_path)
    with enabled():
        assert_same(dict(single_file_utils.load_single_file_checkpoint(str(path))), tensors)
        lora = diffusers.loaders.StableDiffusionLoraLoaderMixin.lora_state_dict
        for source in (tmp_path, path):
            assert_same(dict(lora(str(source))[0]), tensors)


def test_sentence_transformers_finds_the_weights_of_its_own_modules(tmp_path, monkeypatch):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense

    monkeypatch.chdir(tmp_path)
    save_encoder()
    model = library.SentenceTransformer("model", device="cpu").append(Dense(128, 4))
    model.save("model", create_model_card=False)
    pack(tmp_path)
    with enabled():
        loaded = library.SentenceTransformer("model", device="cpu")
        assert library.util.file_io.load_file_path("model", pathlib.Path("config.json"))
    assert_same(loaded.state_dict(), model.state_dict())


def test_the_trainer_resumes_from_it(tmp_path):
    (saved := decoder()).save_pretrained(tmp_path)
    pack(tmp_path)
    settings = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, report_to=[])
    trainer = transformers.Trainer(decoder(), settings)
    with enabled():
        trainer._load_from_checkpoint(str(tmp_path))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_same(trainer.model.state_dict(), saved.state_dict())


def test_a_load_without_a_mapping_is_served_and_verified(tmp_path, device):
    def load():
        kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(tmp_path, disable_mmap=True, device_map=device).state_dict()

    (saved := decoder()).save_pretrained(tmp_path)
    path, state = tmp_path / "model.safetensors", saved.state_dict()
    counts = like_stock(load)
    assert counts.served["safetensors"] == sum(each.nbytes for each in state.values())
    assert "mapped" not in counts.routes
    assert "open" not in vars(transformers.modeling_utils)

    path.write_bytes(path.read_bytes()[:-9])
    assert like_stock(load).raised
    headrace.save(state, path, metadata={"format": "pt"})
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with enabled(), pytest.raises(headrace.ChecksumError):
        load()
    path.write_bytes(whole)
    pack(tmp_path)
    with enabled():
        assert_same({name: each.cpu() for name, each in load().items()}, state)


def test_the_short_name_stands_in_too(tmp_path):
    (saved := decoder()).save_pretrained(tmp_path)
    pack(tmp_path)
    (tmp_path / "model.safetensors.hrpack").rename(tmp_path / "model.hrpack")
    auto = transformers.AutoModelForCausalLM
    models = [from_pretrained(auto, tmp_path, device="cpu"), decoder()]
    with enabled():
        models.append(auto.from_pretrained(tmp_path))
        accelerate.load_checkpoint_in_model(models[1], tmp_path)
        listed = list(accelerate.checkpointing.Path(tmp_path).glob("*.safetensors"))
    assert listed == [tmp_path / "model.safetensors"]
    for model in models:
        assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("name", ["x.safetensors.hrpack", "x.hrpack"])
def test_a_reader_that_gets_the_wrong_one_of_the_two_names_gives_the_other(web, run, name):
    plain, tensors = web.folder / "x.safetensors", {"a": torch.ones(3)}
    headrace.save(tensors, web.folder / name, codec="lz4")
    for source in (plain, f"{web.url}/{plain.name}"):
        with pytest.raises(headrace.NotFoundError, match=f"packed file {name}"):
            headrace.load(source, "cpu")
    with pytest.raises(headrace.NotFoundError, match=f"packed file {name}"):
        headrace.safe_open(plain, "pt")
    assert f"packed file {name}" in run("inspect", plain).stderr
    with enabled():
        for options in ({}, {"mmap": True}, {"weights_only": False}):
            with pytest.raises(headrace.FormatError, match=r"is a packed file.*x\.safetensors'"):
                torch.load(web.folder / name, **options)
        assert_same(torch.load(plain), tensors)
