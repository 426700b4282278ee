"""What is measured, and what it is measured against."""

import dataclasses

# At their defaults, and tuned for the case. The middle three bypass the page cache by default.
PEERS = ("safetensors", "fastsafetensors", "InstantTensor", "Run:ai streamer", "KvikIO")
COLD_PEERS = (
    *PEERS,
    "safetensors, pread",
    "fastsafetensors, 64 MiB blocks",
    "InstantTensor, depth 16",
    "Run:ai streamer, 32 readers",
    "KvikIO, 16 threads, O_DIRECT",
)
WARM_PEERS = (
    *PEERS,
    "safetensors, pread",
    "fastsafetensors, buffered",
    "InstantTensor, mmap",
    "Run:ai streamer, buffered",
    "KvikIO, 16 threads",
    "KvikIO, 16 threads, no cuFile",
)
PRETRAINED = "Headrace, from_pretrained"


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    baseline: str  #: A ceiling or a loader.
    target: float | None  #: For the subject's rate over the baseline's.
    subject: str = "Headrace"  #: A loader, with any options after a colon.
    model: str = "large"
    cold: bool = False
    cores: int | None = None
    earlier_loads: int = 0
    reuse: bool = False  #: Whether PyTorch keeps the blocks of the earlier loads.
    peers: tuple[str, ...] = ()


CASES = {
    "cold": Case("cold", "disk", 0.95, cold=True, peers=COLD_PEERS),
    "host-cold": Case(
        "into host memory, cold", "safetensors, NumPy", 1, "Headrace, NumPy", cold=True
    ),
    "first": Case("page cache, first load", "link", 0.75, peers=WARM_PEERS),
    "later": Case("page cache, later loads", "link", 0.88, earlier_loads=1),
    "reused": Case(
        "later loads, into PyTorch's cached blocks", "link", None, earlier_loads=1, reuse=True
    ),
    "two-cores": Case("page cache, 2 cores", "link", 0.33, cores=2),
    "tmpfs": Case("tmpfs", "link", 0.60, model="tmpfs", peers=WARM_PEERS),
    "tmpfs-new": Case(
        "tmpfs, never read before", "link", None, model="new tmpfs", peers=("InstantTensor",)
    ),
    "safe-open": Case("`get_tensor` loop", "Headrace", 0.7, "Headrace, safe_open"),
    "small": Case("50,000 tensors of 64 KiB", "safetensors", 3, model="small"),
    "host": Case("into host memory, warm", "safetensors, NumPy", 1, "Headrace, NumPy"),
    "tenth": Case("a tenth of the model", "link", None, model="tenth"),
    "convert": Case("converted to BF16", "link", None, "Headrace, to BF16"),
    "budget": Case(
        "budgets of 16 MiB", "link", None, "Headrace:pinned_budget=16MiB,scratch_budget=16MiB"
    ),
    "pretrained": Case("`from_pretrained`, warm", "transformers", 3, PRETRAINED, "llama"),
    "pretrained-cold": Case(
        "`from_pretrained`, cold", "disk", 0.85, PRETRAINED, "llama", cold=True
    ),
    "packed-first": Case("packed, page cache, first load", "link", 1.05, model="packed"),
    "packed-later": Case(
        "packed, page cache, later loads", "link", 1.25, model="packed", earlier_loads=1
    ),
    "packed-convert": Case("packed, converted to F16", "link", None, "Headrace, to F16", "packed"),
    "packed-safe-open": Case(
        "packed, `get_tensor` loop", "link", None, "Headrace, safe_open", "packed"
    ),
    "packed-small": Case("packed, 50,000 tensors of 64 KiB", "link", None, model="packed small"),
    "packed-huge": Case(
        "packed, first load of five times the model", "link", 1.35, model="packed huge"
    ),
    "huge": Case("page cache, first load of five times the model", "link", 0.9, model="huge"),
}
