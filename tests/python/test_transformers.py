"""headrace.transformers.from_pretrained beside transformers' own."""

import copy
import hashlib
import json
import pickle
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from files import assert_same
from hooks import enabled
from servers import engine
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import headrace
from headrace.transformers import from_pretrained

INDEX = "model.safetensors.index.json"
SIZES = {"hidden_size": 32, "num_hidden_layers": 11, "num_attention_heads": 4, "vocab_size": 99}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "tied": transformers.LlamaConfig(tie_word_embeddings=True, **DECODER),
    "merged experts": transformers.MixtralConfig(num_local_experts=3, **DECODER),
    "partly kept in float32": transformers.T5Config(
        vocab_size=99, d_model=16, d_ff=32, d_kv=4, num_layers=2, decoder_start_token_id=0
    ),
}


def make(folder, kind="tied", **saving):
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if CONFIGS[kind].is_encoder_decoder else AutoModelForCausalLM
    model = auto.from_config(CONFIGS[kind])
    model.generation_config.update(do_sample=True, temperature=0.5, max_new_tokens=3)
    model.save_pretrained(folder, **saving)
    return auto


def described(model):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(model.named_buffers(remove_duplicate=False))
    first_names = {each.data_ptr(): name for name, each in reversed(parameters.items())}
    facts = {
        "class": type(model),
        "training": model.training,
        "config": model.config.to_dict() | {"_name_or_path": None},
        "generation": model.can_generate() and model.generation_config.to_dict(),
        "ties": [first_names[each.data_ptr()] for each in parameters.values()],
        "tensors": [(name, each.device, each.requires_grad) for name, each in tensors.items()],
    }
    return facts, {name: each.cpu() for name, each in tensors.items()}


def assert_alike(ours, stock):
    (facts, tensors), (wanted_facts, wanted) = described(ours), described(stock)
    assert facts == wanted_facts
    assert_same(tensors, wanted)
    tokens = torch.tensor([[5, 9, 2, 40, 7]], device=stock.device)
    inputs = {"decoder_input_ids": tokens} if stock.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(ours(tokens, **inputs)[0], stock(tokens, **inputs)[0])


@pytest.mark.parametrize("dtype", ["auto", torch.float16])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_comes_out_as_it_does_from_transformers(tmp_path, device, kind, dtype):
    auto = make(tmp_path, kind, max_shard_size="100KB")
    ours = from_pretrained(auto, tmp_path, device=device, dtype=dtype)
    assert_alike(ours, auto.from_pretrained(tmp_path, device_map=device, dtype=dtype))
    assert ours.generation_config.temperature == 0.5
    assert ours.name_or_path == str(tmp_path)
    assert ours.headrace_report.device == device
    assert ours.headrace_report.bytes >= sum(each.nbytes for each in ours.parameters())


def test_other_classes_arguments_and_missing_configs(tmp_path):
    make(tmp_path, "merged experts")
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None, "max_length": 7}))
    headrace.save({"stray": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    for kind, given in [
        (AutoModel, {}),
        (transformers.MixtralForCausalLM, {"attn_implementation": "eager", "rms_norm_eps": 0.1}),
        (transformers.MixtralForCausalLM, {"eos_token_id": 7, "use_cache": False}),
        (AutoModelForCausalLM, {"eos_token_id": 7, "torch_dtype": "auto"}),
        (AutoModelForCausalLM, {"config": transformers.AutoConfig.from_pretrained(tmp_path)}),
    ]:
        ours, info = from_pretrained(
            kind, tmp_path, device_map="cpu", output_loading_info=True, **given
        )
        stock, wanted = kind.from_pretrained(tmp_path, output_loading_info=True, **given)
        assert_alike(ours, stock)
        assert ours.config._attn_implementation == stock.config._attn_implementation
        assert info == wanted


def test_packed_and_remote_sources(web, bucket, run, device):
    make(web.folder / "plain", max_shard_size="100KB")
    stock = AutoModelForCausalLM.from_pretrained(web.folder / "plain", device_map=device)
    assert run("pack", web.folder / "plain", web.folder / "packed").returncode == 0
    assert run("cp", web.folder / "packed", f"{bucket.url}/model").returncode == 0
    for source in (web.folder / "packed", f"{web.url}/plain/?secret=1", f"{bucket.url}/model"):
        ours = from_pretrained(AutoModelForCausalLM, source, device=device, engine=engine())
        assert_alike(ours, stock)
        assert "secret" not in ours.name_or_path
        assert ("remote" in ours.headrace_report.routes) == isinstance(source, str)
    given = {"device": device, "subfolder": "packed", "engine": engine()}
    assert_alike(from_pretrained(AutoModelForCausalLM, f"{web.url}/?secret=1", **given), stock)
    with pytest.raises(headrace.ArgumentError, match="token is for a name on the hub"):
        from_pretrained(AutoModelForCausalLM, web.url, token="t", **given)


@pytest.mark.parametrize(
    ("shard_size", "is_packed"),
    [("100KB", False), ("100KB", True), ("1GB", False), ("1GB", True), ("1GB", "model.hrpack")],
)
def test_a_name_is_downloaded_from_the_hub_packed_or_not(
    web, run, tmp_path, monkeypatch, shard_size, is_packed
):
    first = "a" * 40
    make(tmp_path / "made", max_shard_size=shard_size)
    run("pack" if is_packed else "cp", tmp_path / "made", web.folder / first / "below")
    if is_packed == "model.hrpack":
        packed = web.folder / first / "below/model.safetensors.hrpack"
        packed.rename(packed.with_name(is_packed))

    def answer_api(request):
        paths = [f"below/{each.name}" for each in (web.folder / first / "below").iterdir()]
        files = [{"type": "file", "path": path, "size": 1, "oid": first} for path in paths]
        model = {"id": "org/repo", "sha": first, "siblings": [{"rfilename": p} for p in paths]}
        request.answer(200, json.dumps(files if "/tree/" in request.path else model).encode())
        return True

    def script(request):
        if request.path.startswith("/api/"):
            return answer_api(request)
        found = re.fullmatch(r"/org/repo/resolve/(\w+)/(.*)", request.path)
        commit = found and found[1]
        if not found or not (file := web.folder / commit / found[2]).exists():
            request.answer(404, X_Error_Code="EntryNotFound" if found else "NoListing")
            return True
        request.send_response(200)
        request.send_header("Content-Length", file.stat().st_size)
        request.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
        request.send_header("X-Repo-Commit", commit)
        request.end_headers()
        request.wfile.write(file.read_bytes() if request.command == "GET" else b"")
        return True

    web.script = script
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", web.url)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", web.url)
    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    given = {"subfolder": "below", "cache_dir": tmp_path / "cache", "device": "cpu"}
    ours = from_pretrained(AutoModelForCausalLM, "org/repo", revision=first, **given)
    assert_alike(ours, AutoModelForCausalLM.from_pretrained(tmp_path / "made"))
    assert ours.name_or_path == "org/repo"
    assert bool(ours.headrace_report.decoded) == bool(is_packed)


def test_an_adapter_finds_its_base_at_a_url(web, bucket, run, tmp_path):
    peft = pytest.importorskip("peft")
    auto, given = make(web.folder / "in" / "base"), {"device": "cpu", "engine": engine()}
    base = from_pretrained(auto, f"{web.url}/in/", subfolder="base", **given)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(adapter := web.folder / "adapter")

    def name_base(name):
        edit_json(adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path=name))

    loaded = [
        from_pretrained(auto, adapter, **given),
        from_pretrained(auto, web.folder, subfolder="adapter", **given),
        from_pretrained(transformers.LlamaForCausalLM, f"{web.url}/adapter/", **given),
    ]
    assert {each.name_or_path.rstrip("/") for each in loaded} == {f"{web.url}/in/base"}
    assert run("pack", web.folder / "in" / "base", f"{bucket.url}/base").returncode == 0
    name_base(f"{bucket.url}/base")
    half = from_pretrained(auto, adapter, dtype=torch.float16, adapter_name="own", **given)
    name_base(f"{web.url}/absent/")
    with pytest.raises(FileNotFoundError, match=f"{web.url}/absent"):
        from_pretrained(auto, adapter, **given)
    name_base(str(web.folder / "in" / "base"))
    for each in loaded:
        assert_alike(each, auto.from_pretrained(adapter))
    assert_alike(half, auto.from_pretrained(adapter, dtype=torch.float16, adapter_name="own"))


def test_a_missing_shard_is_named(web):
    make(web.folder, max_shard_size="100KB")
    next(web.folder.glob("model-00002-*")).unlink()
    for source in (web.folder, web.url):
        with pytest.raises(FileNotFoundError, match=r"a shard is missing.*model-00002"):
            from_pretrained(AutoModelForCausalLM, source, device="cpu", engine=engine())


def test_damage_is_an_error_and_not_a_missing_weight(tmp_path):
    make(tmp_path, "merged experts")
    path = tmp_path / "model.safetensors"
    headrace.save(headrace.load(path, "cpu"), path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(headrace.ChecksumError, match="is damaged"):
        from_pretrained(AutoModelForCausalLM, tmp_path, device="cpu")


def test_arguments_that_cannot_be_met_are_named(tmp_path, run):
    def refused(cause, source=tmp_path / "plain", kind=AutoModelForCausalLM, **given):
        with pytest.raises(headrace.Error, match=cause):
            from_pretrained(kind, source, **{"device": "cpu"} | given)

    model = make(tmp_path / "plain").from_pretrained(tmp_path / "plain")
    refused("not both", device_map="cpu")
    refused("must be a class of transformers", kind=dict)
    refused("has no checksums", verify=True)
    assert run("pack", tmp_path / "plain", tmp_path / "packed").returncode == 0
    offloading = {"device_map": {"model": "disk", "lm_head": "disk"}, "offload_folder": tmp_path}
    refused("must be plain local files", tmp_path / "packed", device=None, **offloading)
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    refused("PyTorch read the weights", tmp_path / "pickled", require="staged")


def test_variants_and_pickles_load_from_folders_and_urls(web, device):
    stock = make(web.folder, variant="fp16").from_pretrained(
        web.folder, variant="fp16", device_map=device
    )
    for source in (web.folder, f"{web.url}/"):
        given = {"device": device, "engine": engine()}
        assert_alike(from_pretrained(AutoModelForCausalLM, source, variant="fp16", **given), stock)
    torch.save(stock.state_dict(), web.folder / "pytorch_model.bin")
    for source in (web.folder, f"{web.url}/"):
        assert_alike(from_pretrained(AutoModelForCausalLM, source, **given), stock)


def test_the_recorded_name_is_one_that_transformers_loads(tmp_path):
    auto = make(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    model = from_pretrained(auto, tmp_path / "other.safetensors", device="cpu")
    assert {model.name_or_path, model.model.name_or_path, model.config.name_or_path} == {
        str(tmp_path)
    }


def test_an_old_packed_file_does_not_hide_weights_that_were_saved_later(tmp_path, run):
    auto, folder = make(tmp_path / "plain"), tmp_path / "packed"
    assert run("pack", tmp_path / "plain", folder).returncode == 0
    model = from_pretrained(auto, folder, device="cpu")
    model.model.norm.weight.data += 1
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with enabled():
        assert auto.from_pretrained(folder).model.norm.weight[0] == 2
    model.model.norm.weight.data += 1
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "pytorch_model.bin").unlink(missing_ok=True)
    assert from_pretrained(auto, folder, device="cpu").model.norm.weight[0] == 3
    with enabled():
        assert auto.from_pretrained(folder).model.norm.weight[0] == 3


def test_a_pickled_model_needs_no_headrace(tmp_path):
    model = from_pretrained(make(tmp_path), tmp_path, device="cpu")
    assert b"headrace._" not in pickle.dumps(model)
    assert b"headrace.transformers" not in pickle.dumps(model)
    assert copy.deepcopy(model).headrace_report.bytes == model.headrace_report.bytes > 0


def test_a_url_without_a_config_is_named(web):
    with pytest.raises(FileNotFoundError, match=rf"{web.url}/absent.*has no config\.json"):
        from_pretrained(AutoModelForCausalLM, f"{web.url}/absent/", device="cpu", engine=engine())


def test_the_hooks_are_gone_afterwards(tmp_path):
    before = safetensors.safe_open
    with pytest.raises((OSError, ValueError)):
        from_pretrained(AutoModelForCausalLM, tmp_path, device="cpu")
    assert safetensors.safe_open is transformers.modeling_utils.safe_open is before


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_an_index_that_disagrees_with_its_shards_gives_what_transformers_gives(tmp_path):
    def change(index):
        names = index["weight_map"]
        shard = names.pop("model.layers.1.mlp.up_proj.weight")
        names |= {"lm_head.weight": shard, "model.rotary_emb.inv_freq": shard}
        assert names["model.norm.weight"] != names["model.embed_tokens.weight"]
        names["model.norm.weight"] = names["model.embed_tokens.weight"]

    auto = make(tmp_path, max_shard_size="100KB")
    wanted = auto.from_pretrained(tmp_path)
    edit_json(tmp_path / INDEX, change)
    assert_alike(auto.from_pretrained(tmp_path), wanted)
    assert_alike(from_pretrained(auto, tmp_path, device="cpu"), wanted)


def test_a_listed_weight_that_no_shard_holds_is_not_left_random(tmp_path):
    auto, name = make(tmp_path, max_shard_size="100KB"), "model.layers.1.mlp.up_proj.weight"
    new_head = transformers.AutoModelForSequenceClassification
    _, info = from_pretrained(new_head, tmp_path, device="cpu", output_loading_info=True)
    assert info["missing_keys"] == {"score.weight"}
    shard = tmp_path / json.loads((tmp_path / INDEX).read_text())["weight_map"][name]
    headrace.save(headrace.load(shard, "cpu", names=lambda each: each != name), shard)
    for kind in (auto, AutoModel):
        with pytest.raises(headrace.FormatError, match=f"lacks tensor '{name}'"):
            from_pretrained(kind, tmp_path, device="cpu")


def test_of_several_models_in_a_folder_it_takes_that_of_transformers(web, run, tmp_path):
    def check(value):
        for source in (web.folder, f"{web.url}/"):
            ours = from_pretrained(auto, source, device="cpu", engine=engine())
            assert ours.model.norm.weight[0] == value

    def save(value, name):
        tensors["model.norm.weight"][0] = value
        (web.folder / name).parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, web.folder / name, {"format": "pt"})

    def configure(name):
        edit_json(web.folder / "config.json", lambda c: c.update(transformers_weights=name))

    auto = make(web.folder, max_shard_size="100KB")
    tensors = headrace.load(web.folder, "cpu")
    save(2, "model.safetensors")
    save(3, "sub/other.safetensors")
    for name, value in ((None, 2), (INDEX, 1), ("sub/other.safetensors", 3)):
        configure(name)
        assert auto.from_pretrained(web.folder).model.norm.weight[0] == value
        check(value)
    plain = (web.folder / "sub/other.safetensors").rename(tmp_path / "plain.safetensors")
    assert run("pack", plain, web.folder / "sub/other.safetensors.hrpack").returncode == 0
    check(3)
    for name in ("../plain.safetensors", str(plain), "weights.bin", ""):
        configure(name)
        with pytest.raises(ValueError, match=r"transformers_weights|transformers file"):
            check(None)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("auto", "name", "scheme"),
    [
        (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", ""),
        (AutoModelForCausalLM, "distilbert/distilgpt2", ""),
        (AutoModelForSeq2SeqLM, "google-t5/t5-small", "hf://"),
        (transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased", ""),  # renamed keys
    ],
)
def test_published_models_give_equal_logits(auto, name, scheme):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(str(error))
    source = name if huggingface_hub.constants.HF_HUB_OFFLINE else scheme + name
    ours = from_pretrained(auto, source, device="cpu")
    assert_alike(ours, auto.from_pretrained(name))
    assert ours.name_or_path == name


@pytest.mark.gpu
def test_no_weight_lands_before_the_work_on_the_stream_has_ended(tmp_path):
    auto, stream = make(tmp_path), torch.cuda.Stream()
    wanted = auto.from_pretrained(tmp_path, device_map="cuda:0").state_dict()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)
    model = from_pretrained(auto, tmp_path, stream=stream)
    assert stream.query()
    assert all(torch.equal(each, wanted[name]) for name, each in model.state_dict().items())
