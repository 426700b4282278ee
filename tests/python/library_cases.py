"""Tiny models of real libraries: how each is saved, loaded and run.

A case imports its own libraries, since a GPU node may lack some. It works in the current folder.
"""

import dataclasses
import json
import pathlib
from collections.abc import Callable

import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
REMOTE_CODE = """
import transformers

class DoublingConfig(transformers.LlamaConfig):
    model_type = "doubling"

class DoublingModel(transformers.LlamaForCausalLM):
    config_class = DoublingConfig

    def forward(self, tokens):
        return (2 * super().forward(tokens).logits,)
"""


def on_tokens(model, device):
    return model(torch.tensor([[5, 9, 2, 40, 7]], device=device))[0]


def on_images(model, device):
    return model(torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32).to(device))


@dataclasses.dataclass
class Case:
    name: str
    save: Callable
    #: Gets the device. If `is_transformers`, it also gets the function that loads a model.
    load: Callable
    forward: Callable = on_tokens
    needs: tuple = ()
    is_transformers: bool = False
    finds_packed_files: bool = True
    offloads: bool = False  #: Weights stay in their files, and are read at each use.
    converted_size: float = 1  #: The size in the model's dtype, over the size in the file.


def by_transformers(name, save, source="model", kind=AutoModelForCausalLM, given=None, **more):
    def load(device, from_pretrained):
        return from_pretrained(kind, source, device_map=device, **given or {})

    return Case(name, save, load, is_transformers=True, **more)


def decoder(kind="llama", dtype=torch.bfloat16, **settings):
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | {"num_key_value_heads": 2} | settings
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def saver(make=decoder, **saving):
    return lambda: make().save_pretrained("model", **saving)


def edit_config(**entries):
    path = pathlib.Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def save_tokenizer():
    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    transformers.BertTokenizer(vocab=words).save_pretrained("model")


def save_encoder(kind=transformers.BertModel):
    kind(transformers.BertConfig(**SIZES)).save_pretrained("model")
    save_tokenizer()


def save_pickles(count):
    """transformers 5 reads this layout, and no longer writes it."""
    model = decoder(tie_word_embeddings=count == 1)
    model.config.save_pretrained("model")
    state = model.state_dict()
    if count == 1:
        torch.save(state, "model/pytorch_model.bin")
        return
    files = {
        name: f"pytorch_model-{at % count + 1:05}-of-{count:05}.bin"
        for at, name in enumerate(state)
    }
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, f"model/{file}")
    index = {"metadata": {}, "weight_map": files}
    pathlib.Path("model/pytorch_model.bin.index.json").write_text(json.dumps(index))


def save_remote_code():
    decoder().save_pretrained("model")
    pathlib.Path("model/doubling.py").write_text(REMOTE_CODE)
    classes = {
        "AutoConfig": "doubling.DoublingConfig",
        "AutoModelForCausalLM": "doubling.DoublingModel",
    }
    edit_config(model_type="doubling", auto_map=classes)


def save_quantized(model, quantize, config):
    """Saves what `quantize` gives for each tensor, since transformers needs a GPU to make it."""
    model.save_pretrained("model")
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= quantize(name, tensor) or {name: tensor}
    safetensors.torch.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    edit_config(quantization_config=config)


def save_fp8():
    def quantize(name, weight):
        scale = weight.float().abs().max().reshape(1, 1) / 448
        return name.endswith("_proj.weight") and {
            name: (weight / scale).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": scale,
        }

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_quantized(decoder(num_key_value_heads=4), quantize, config)


def on_tokens_unless_fp8(model, device):
    """Without a GPU, transformers dequantizes. With one, it would download its FP8 kernels."""
    is_fp8 = any(each.dtype == torch.float8_e4m3fn for each in model.parameters())
    return None if is_fp8 else on_tokens(model, device)


def save_mxfp4():
    def quantize(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        blocks = weight.shape[0], weight.shape[2], weight.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(118, 122, blocks, dtype=torch.uint8),
        }

    model = decoder("gpt_oss", num_local_experts=2, num_experts_per_tok=2, head_dim=32)
    save_quantized(model, quantize, {"quant_method": "mxfp4"})


def load_mxfp4(device, from_pretrained):
    """Unless it dequantizes, transformers downloads kernels."""
    config = transformers.Mxfp4Config(dequantize=True)
    return from_pretrained(
        AutoModelForCausalLM, "model", device_map=device, quantization_config=config
    )


def save_bitsandbytes(**settings):
    decoder().save_pretrained("model")
    config = transformers.BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(
        "model", device_map="cpu", quantization_config=config
    )
    model.save_pretrained("model")


def load_and_quantize(device, from_pretrained):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return from_pretrained(
        AutoModelForCausalLM, "model", device_map=device, quantization_config=config
    )


def save_compressed_tensors(scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = decoder()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.005, 0.01)
        elif name.endswith("_zero_point"):
            parameter.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("model")
    compressor.update_config("model")


def save_lora():
    import peft

    decoder().save_pretrained("model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained("model")
    peft.get_peft_model(base, config, autocast_adapter_dtype=False).save_pretrained("adapter")


def load_peft(device):
    import peft

    base = AutoModelForCausalLM.from_pretrained("model", device_map=device)
    return peft.PeftModel.from_pretrained(base, "adapter", torch_device=device)


def load_adapter(device):
    model = AutoModelForCausalLM.from_pretrained("model", device_map=device)
    model.load_adapter("adapter")
    return model


def load_offloaded(device, from_pretrained):
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    places = dict.fromkeys(parts, device) | {"model.layers.1": "disk"}
    return from_pretrained(
        AutoModelForCausalLM, "model", device_map=places, offload_folder="offloaded"
    )


def load_pipeline(device):
    return transformers.pipeline("text-classification", "model", device=device)


def load_into_pipeline(device, from_pretrained):
    kind = transformers.AutoModelForSequenceClassification
    model = from_pretrained(kind, "model", device_map=device)
    return transformers.pipeline("text-classification", model, tokenizer="model")


def save_classifier():
    save_encoder(transformers.BertForSequenceClassification)


def classify(pipeline, device):
    return pipeline("a b a", top_k=None)


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)


def load_unet(device):
    import diffusers

    return diffusers.UNet2DModel.from_pretrained("model").to(device)


def denoise(model, device):
    return on_images(lambda images: model(images, 3).sample, device)


def diffusion_pipeline():
    import diffusers

    return diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())


def load_diffusion_pipeline(device):
    import diffusers

    return diffusers.DiffusionPipeline.from_pretrained("model").to(device)


def draw(pipeline, device):
    return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images


def save_timm():
    import timm

    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "model", safe_serialization=True)


def load_timm(device):
    import timm

    return timm.create_model("local-dir:model", pretrained=True).to(device).eval()


def save_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    save_encoder()
    SentenceTransformer("model", device="cpu").save("model", create_model_card=False)


def load_sentence_transformer(device):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("model", device=device)


def load_and_dispatch(device):
    import accelerate

    with accelerate.init_empty_weights():
        model = decoder()
    return accelerate.load_checkpoint_and_dispatch(model, "model", {"": device}).eval()


def lightning_class():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(
                torch.nn.Conv2d(3, width, 3), torch.nn.BatchNorm2d(width)
            )

        def forward(self, images):
            return self.layers(images)

        def training_step(self, images):
            return self(images).std()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Classifier


def save_lightning():
    import lightning

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **quiet)
    trainer.fit(lightning_class()(width=32), torch.utils.data.DataLoader(torch.randn(1, 3, 8, 8)))
    trainer.save_checkpoint("model/last.ckpt")


def load_lightning(device):
    return lightning_class().load_from_checkpoint("model/last.ckpt", map_location=device).eval()


BITSANDBYTES, COMPRESSED, PEFT = ("bitsandbytes",), ("compressed_tensors",), ("peft",)
CASES = [
    by_transformers("tied weights", saver(lambda: decoder(tie_word_embeddings=True))),
    by_transformers("shards", saver(max_shard_size="200KB")),
    by_transformers("MoE", saver(lambda: decoder("mixtral", num_local_experts=3))),
    by_transformers("bfloat16 to float16", saver(), given={"dtype": torch.float16}),
    by_transformers(
        "float32 to bfloat16",
        saver(lambda: decoder(dtype=torch.float32)),
        given={"dtype": torch.bfloat16},
        converted_size=0.5,
    ),
    by_transformers(
        "variant", saver(variant="bf16", max_shard_size="200KB"), given={"variant": "bf16"}
    ),
    by_transformers("remote code", save_remote_code, given={"trust_remote_code": True}),
    Case("disk offload", saver(), load_offloaded, is_transformers=True, offloads=True),
    by_transformers(".bin", lambda: save_pickles(1), finds_packed_files=False),
    by_transformers(".bin shards", lambda: save_pickles(3), finds_packed_files=False),
    by_transformers("FP8", save_fp8, forward=on_tokens_unless_fp8),
    Case("MXFP4", save_mxfp4, load_mxfp4, is_transformers=True),
    by_transformers(
        "bitsandbytes NF4",
        lambda: save_bitsandbytes(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        ),
        needs=BITSANDBYTES,
    ),
    by_transformers(
        "bitsandbytes int8", lambda: save_bitsandbytes(load_in_8bit=True), needs=BITSANDBYTES
    ),
    Case(
        "bitsandbytes while loading",
        saver(),
        load_and_quantize,
        needs=BITSANDBYTES,
        is_transformers=True,
    ),
    by_transformers(
        "compressed-tensors W4A16", lambda: save_compressed_tensors("W4A16"), needs=COMPRESSED
    ),
    by_transformers(
        "compressed-tensors FP8", lambda: save_compressed_tensors("FP8_DYNAMIC"), needs=COMPRESSED
    ),
    by_transformers("LoRA folder", save_lora, "adapter", needs=PEFT),
    Case("LoRA by load_adapter", save_lora, load_adapter, needs=PEFT),
    Case("LoRA by peft", save_lora, load_peft, needs=PEFT),
    Case("pipeline by name", save_classifier, load_pipeline, classify),
    Case(
        "pipeline of a model", save_classifier, load_into_pipeline, classify, is_transformers=True
    ),
    Case(
        "diffusers model", saver(unet, max_shard_size="200KB"), load_unet, denoise, ("diffusers",)
    ),
    Case(
        "diffusers pipeline",
        saver(diffusion_pipeline),
        load_diffusion_pipeline,
        draw,
        ("diffusers",),
    ),
    Case("timm", save_timm, load_timm, on_images, ("timm",)),
    Case(
        "sentence-transformers",
        save_sentence_transformer,
        load_sentence_transformer,
        lambda model, device: model.encode(["a b", "b"]),
        ("sentence_transformers",),
    ),
    Case("accelerate", saver(max_shard_size="400KB"), load_and_dispatch),
    Case(
        "Lightning",
        save_lightning,
        load_lightning,
        on_images,
        ("lightning",),
        finds_packed_files=False,
    ),
]
