"""headrace.transformers.from_pretrained beside transformers' own."""

import hashlib
import json
import pathlib
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from files import assert_same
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


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_name_is_downloaded_from_a_mirror_that_lists_no_files(
    web, python, run, tmp_path, monkeypatch, shard_size, is_packed
):
    first, second = "a" * 40, "b" * 40
    make(tmp_path / "made", max_shard_size=shard_size)
    run("pack" if is_packed else "cp", tmp_path / "made", web.folder / first / "below")
    main = iter([first, first])  # it moves on after the first file's HEAD and GET

    def script(request):
        found = re.fullmatch(r"/org/repo/resolve/(\w+)/(.*)", request.path)
        commit = found and (next(main, second) if found[1] == "main" else found[1])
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
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    find = "from headrace._hub import locate; print(locate('org/repo', subfolder='below'))"
    got, wanted = (
        {each.name: each.read_bytes() for each in (folder / "below").iterdir()}
        for folder in (pathlib.Path(python(find)), web.folder / first)
    )
    assert got == wanted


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


def test_it_says_what_it_does_not_support(tmp_path):
    make(tmp_path)

    def refused(cause, kind=AutoModelForCausalLM, **given):
        with pytest.raises(headrace.Error, match=cause):
            from_pretrained(kind, tmp_path, **{"device": "cpu"} | given)

    refused("trust_remote_code is not supported", trust_remote_code=True)
    refused("gguf_file is not supported", gguf_file="a.gguf")
    refused("offloading to disk", device=None, device_map={"": "disk"})
    refused("not both", device_map="cpu")
    refused("has no model for a LlamaConfig", AutoModelForSeq2SeqLM)
    refused("must be a class of transformers", dict)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused("config has quantization_config")
    (tmp_path / "config.json").unlink()
    refused(r"has no config\.json")
    (tmp_path / "adapter_config.json").write_text("{}")
    refused("holds a PEFT adapter")
    (tmp_path / "adapter_config.json").unlink()
    (tmp_path / "model.safetensors").rename(tmp_path / "value_head.safetensors")
    refused("pickle files are not supported", config=CONFIGS["tied"])


def test_a_config_cannot_choose_code_from_the_hub(tmp_path):
    auto = make(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(attn_implementation="a/b"))
    with pytest.raises(headrace.ArgumentError, match="names code on the hub"):
        from_pretrained(auto, tmp_path, device="cpu")
    model = from_pretrained(auto, tmp_path, device="cpu", attn_implementation="eager")
    assert model.config._attn_implementation == "eager"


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
        with pytest.raises(headrace.FormatError, match="transformers_weights"):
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
    assert_alike(from_pretrained(auto, source, device="cpu"), auto.from_pretrained(name))


@pytest.mark.gpu
def test_no_weight_lands_before_the_work_on_the_stream_has_ended(tmp_path):
    auto, stream = make(tmp_path), torch.cuda.Stream()
    wanted = auto.from_pretrained(tmp_path, device_map="cuda:0").state_dict()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)
    model = from_pretrained(auto, tmp_path, stream=stream)
    assert stream.query()
    assert all(torch.equal(each, wanted[name]) for name, each in model.state_dict().items())
