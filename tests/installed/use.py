"""Uses each part of an installed package: the extension, the command and the drop-in."""

import json
import subprocess
import sys

import numpy

import headrace

assert headrace.__file__.startswith(sys.prefix)
weights = numpy.random.default_rng().random((1000, 1000))
headrace.save({"w": weights}, "model.safetensors")
assert (headrace.load("model.safetensors", framework="np")["w"] == weights).all()
codes = {finding["code"] for finding in headrace.doctor(".").findings}
assert codes
assert not any(code.startswith("probe_") for code in codes), codes

report = json.loads(subprocess.check_output(["headrace", "load", "model.safetensors", "--json"]))
assert report["bytes"] == weights.nbytes
assert report["verified"]

client = "import ctypes; print(ctypes.CDLL(None).cuFileDriverOpen())"
done = subprocess.run(
    ["headrace", "run", "--", sys.executable, "-c", client], capture_output=True, text=True
)
assert done.stdout == "0\n", done
