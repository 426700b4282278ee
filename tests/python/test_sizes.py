"""Sizes as text."""

import numpy
import pytest

import headrace
from headrace._arguments import size_of


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("4Ki", 4096), ("512Mi", 512 << 20), ("1.5Gi", 3 << 29), ("2Ti", 2 << 40)],
        *[("1Pi", 1 << 50), ("1Ei", 1 << 60), ("+1Gi", 1 << 30), ("512MiB", 512 << 20)],
        *[("4k", 4000), ("129M", 129 * 10**6), ("2G", 2 * 10**9), ("1T", 10**12), ("1P", 10**15)],
        *[("1E", 10**18), ("129e6", 129 * 10**6), ("12E3", 12000), ("1.5 gb", 15 * 10**8)],
        ("1288490188800m", 1288490189),  # how Kubernetes prints 1.2Gi
    ],
)
def test_sizes_are_read_as_kubernetes_reads_them(text, size):
    assert size_of(text, "size") == size


@pytest.mark.parametrize(
    "text", ["512m", "2g", "Mi", "1Mii", "1Xi", "-1Gi", "8Ei", "1.5", "1e-3", "1e999", "nan", "inf"]
)
def test_ambiguous_and_impossible_sizes_are_refused(text):
    with pytest.raises(headrace.ArgumentError, match="not a size"):
        size_of(text, "size")


def test_options_and_arguments_take_those_sizes(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_PINNED_BUDGET", "512Mi")
    engine = headrace.Engine(headrace.Options(chunk_size="128Ki"))
    tensors = {name: numpy.zeros(512, "u1") for name in "abcd"}
    headrace.save(tensors, tmp_path, max_shard_size="1Ki", engine=engine)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
