"""Tensors of trained models, and of their training, whose packed size is worth knowing."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import headrace

State = dict[str, torch.Tensor]


def real_tensors() -> Iterator[tuple[str, State]]:
    """Downloads two small models from the hub. The text is this project's manual."""
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    yield "BF16, SmolLM2", dict(headrace.load(f"hf://{smol}/model.safetensors", "cpu"))

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    weights = {name: each.detach() for name, each in model.named_parameters()}
    yield "F32, DistilGPT2", weights
    yield "F16, DistilGPT2", {name: each.half() for name, each in weights.items()}
    scaled = {name: each * (448 / each.abs().max()) for name, each in weights.items()}
    yield "F8_E4M3, DistilGPT2", {k: v.to(torch.float8_e4m3fn) for k, v in scaled.items()}

    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = torch.tensor(tokenizer("".join(page.read_text() for page in pages))["input_ids"])
    for dtype in (torch.uint16, torch.int32, torch.int64):
        yield f"token ids, {dtype}", {"ids": ids.to(dtype)}

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in ids[: 10 * 128].view(10, 1, 128):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    moments = [each[key] for each in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    yield "Adam's F32 moments, DistilGPT2", {f"{i}": each for i, each in enumerate(moments)}
