"""Switching the hooks on and off, and `headrace run` for a program that knows nothing of them."""

import json
import os
import subprocess
import sys
import types

import safetensors
import safetensors.torch
import torch
from hooks import enabled

import headrace

PROGRAM = """
import multiprocessing, os, sys
from safetensors.torch import load_file

def work():
    assert load_file(sys.argv[1])["a"].sum() == 1000
    os._exit(0)

if __name__ == "__main__":
    assert "site's own" in os.environ["SEEN"] and "dropin" not in "".join(sys.path)
    for method in ("spawn", "fork"):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    import torch
    torch.load(sys.argv[2])
"""


def test_names_that_were_imported_before_or_meanwhile_are_served_and_then_restored(monkeypatch):
    def names():
        return [
            earlier.opener,
            earlier.saver,
            torch.serialization._open_zipfile_reader,
            *sys.meta_path,
        ]

    earlier, later = types.ModuleType("earlier"), types.ModuleType("later")
    earlier.opener, earlier.saver = safetensors.safe_open, safetensors.torch.save_file
    monkeypatch.setitem(sys.modules, "earlier", earlier)
    monkeypatch.setitem(sys.modules, "later", later)
    before = names()
    with enabled():
        headrace.enable()
        later.opener = safetensors.safe_open
        assert earlier.opener is later.opener is not before[0]
        assert earlier.saver is not before[1]
    headrace.disable()
    assert names() == before
    assert later.opener is before[0]


def test_a_hook_that_is_still_held_serves_nothing_after_disable(path):
    with enabled():
        opener, saver = safetensors.safe_open, safetensors.torch.save_file
    before = headrace.stats()
    saver({"a": torch.ones(1)}, path)
    assert type(opener(path, "pt")) is safetensors.safe_open
    assert headrace.stats().served == before.served


def test_enable_imports_no_framework_and_hooks_those_that_come_later(python, path):
    headrace.save({"a": torch.ones(5)}, path)
    script = """
import sys, headrace
headrace.enable()
assert "torch" not in sys.modules
import headrace.torch, safetensors.torch, torch
assert type(torch.__loader__).__name__ == "SourceFileLoader"
safetensors.torch.load_file(sys.argv[1])
print(headrace.stats().served)
left_open = safetensors.safe_open(sys.argv[1], 'pt')
"""
    assert python(script, path) == "{'safetensors': 20}"


def test_run_serves_a_program_and_its_children(command, path, tmp_path):
    safetensors.torch.save_file({"a": torch.ones(1000)}, path)
    torch.save(torch.ones(10), tmp_path / "small.pt")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SEEN'] = \"site's own\"")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    program = [sys.executable, tmp_path / "program.py", path, tmp_path / "small.pt"]
    done = subprocess.run(
        [command, "run", "--report", tmp_path / "report", "--", *program],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert (report["served"], report["routes"]) == ({"safetensors": 8000}, {"mapped": 8000})
    assert (report["unserved"], report["unserved_calls"]) == ({"small": 40}, {"small": 1})
    assert "served: safetensors 8.00 KB" in done.stderr.replace("kB", "KB")
    assert "not served: 40 B in 1 call. They were too small" in done.stderr


def test_run_without_the_dashes_says_how_to_give_a_program(run):
    done = run("run", "python", "-c", "print(1)")
    assert done.returncode != 0
    assert "headrace run -- PROGRAM" in done.stderr


def test_run_says_when_an_interpreter_lacks_the_package(run_program, tmp_path):
    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    alone = 'PYTHONPATH="${PYTHONPATH%%:*}" "$0" -c "print(1 + 1)"'
    output, report = run_program("sh", "-c", alone, bare / "bin" / "python")
    assert output.startswith("2\n")
    assert [reason["code"] for reason in report["fallbacks"]] == ["no_hooks"]
