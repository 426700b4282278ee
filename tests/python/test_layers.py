"""A folder of src includes only its own headers, the installed ones and those of lower layers."""

import re

from native import ROOT

LAYERS = [
    *("util", "node", "codec", "format", "telemetry", "device", "storage"),
    *("engine", "model", "table", "checkpoint", "dataset", "tools"),
]


def test_no_layer_includes_a_higher_one():
    source = ROOT / "src"
    assert sorted(path.name for path in source.iterdir() if path.is_dir()) == sorted(LAYERS)
    wrong = []
    for path in source.glob("*/**/*.[ch]*"):
        name = path.relative_to(source)
        allowed = ["headrace", *LAYERS[: LAYERS.index(name.parts[0]) + 1]]
        included = re.findall(r'#include "(.+)"', path.read_text())
        wrong += [f"{name}: {each}" for each in included if each.split("/")[0] not in allowed]
    assert wrong == []
