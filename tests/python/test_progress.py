"""The progress bar, the logger, and the Literal types of arguments."""

import contextlib
import io
import logging
import sys
import threading
import types
import typing

import numpy
import pytest
import torch

import headrace
import headrace.torch
from headrace import _arguments, _frameworks, _progress

TENSORS = {"weight": torch.ones(1000, 500), "bias": torch.ones(1000)}


class Terminal(io.StringIO):
    """Lets a server hold a reply until a bar with a total has been drawn."""

    def __init__(self):
        super().__init__()
        self.has_bar = threading.Event()
        self.gave_up = False

    def await_bar(self):
        self.gave_up |= not self.has_bar.wait(20)
        self.has_bar.set()

    def isatty(self):
        return True

    def write(self, text):
        if "%|" in text:
            self.has_bar.set()
        return super().write(text)


@pytest.fixture
def no_delay(monkeypatch):
    for name in ("TQDM_DISABLE", *_progress._RANK_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(_progress, "_DELAY", 0)
    monkeypatch.setattr(_progress, "_INTERVAL", 0)


def shown(job, stream=None):
    with contextlib.redirect_stderr(stream or Terminal()) as stream:
        job()
    return stream.getvalue()


def iterate(path):
    return lambda: list(headrace.iter_tensors(path, "cpu"))


@pytest.fixture
def saved(path):
    headrace.save(TENSORS, path)
    return path


def hooked():
    layer = torch.nn.Linear(500, 1000)
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    return layer


JOBS = {
    "load": lambda url: headrace.load(url, "cpu"),
    "device map": lambda url: headrace.load(url, {"": "cpu"}),
    "load_into": lambda url: headrace.load_into(torch.nn.Linear(500, 1000), url),
    "load_model": lambda url: headrace.torch.load_model(torch.nn.Linear(500, 1000), url),
    "load_model with a hook": lambda url: headrace.torch.load_model(hooked(), url),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_load_that_waits_shows_a_bar_and_erases_it(no_delay, web, job):
    headrace.save(TENSORS, web.folder / "m.safetensors")
    terminal = Terminal()

    def hold(request):
        if not request.headers["Range"].startswith("bytes=0-"):
            terminal.await_bar()

    web.script = hold
    text = shown(lambda: JOBS[job](f"{web.url}/m.safetensors?token=secret"), terminal)
    assert not terminal.gave_up
    assert "load " in text
    assert "/2.00M" in text
    assert "secret" not in text
    assert text.endswith(" \r")


@pytest.mark.parametrize("job", ["save", "save_async", "step", "restore"])
def test_a_save_or_a_restore_that_waits_shows_a_bar(no_delay, bucket, gateway, job):
    url, terminal = f"s3://{bucket.name}/x", Terminal()
    run = headrace.Checkpoints(url)
    if job == "restore":
        run.save(1, dict(TENSORS)).result()

    def hold(request):
        if request.command == "PUT" or not request.headers.get("Range", "=0-").count("=0-"):
            terminal.await_bar()

    gateway.script = hold
    jobs = {
        "save": lambda: headrace.save(TENSORS, url),
        "save_async": lambda: headrace.save_async(TENSORS, url).result(),
        "step": lambda: run.save(1, TENSORS).result(),
        "restore": lambda: run.restore({}),
    }
    assert "/2.00M" in shown(jobs[job], terminal)
    assert not terminal.gave_up


def test_jobs_of_many_reads_show_a_bar(no_delay, saved):
    assert "/2.00M" in shown(iterate(saved))
    assert "2.00MB" in shown(headrace.safe_open(saved, "pt").get_tensors)


def test_a_quick_job_shows_nothing(no_delay, saved, monkeypatch):
    monkeypatch.setattr(_progress, "_DELAY", 3600)
    assert shown(iterate(saved)) == ""


@pytest.mark.parametrize("setting", ["TQDM_DISABLE=1", "RANK=3", "SLURM_PROCID=1", "LOCAL_RANK=1"])
def test_the_environment_silences_the_bar(no_delay, saved, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    assert shown(iterate(saved)) == ""
    monkeypatch.setenv(setting.split("=")[0], "0")
    assert shown(iterate(saved))


def test_the_groups_rank_counts_once_there_is_a_group(no_delay, saved, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        assert bool(shown(iterate(saved))) == (rank == 0)


def test_only_a_terminal_or_a_notebook_gets_a_bar(no_delay, saved, monkeypatch):
    assert shown(iterate(saved), io.StringIO()) == ""
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    assert "%|" in shown(iterate(saved), io.StringIO())


def test_a_job_needs_neither_tqdm_nor_standard_error(no_delay, saved, monkeypatch):
    with contextlib.redirect_stderr(None):
        assert len(iterate(saved)()) == 2
    _progress._bar_class.cache_clear()
    monkeypatch.setitem(sys.modules, "tqdm.std", None)
    assert shown(iterate(saved)) == ""


def test_a_files_name_stays_text(no_delay, tmp_path, caplog):
    headrace.save(TENSORS, path := tmp_path / "a\x1b[2J\n{bar}%s\udcff")
    with caplog.at_level(logging.INFO, "headrace"):
        text = shown(iterate(path))
    for each in (text, caplog.messages[0]):
        assert "{bar}%s" in each
        assert each.replace("\r", "").isprintable()


def test_each_job_logs_one_line_with_its_report(saved, caplog):
    def open_and_close():
        with headrace.safe_open(saved, "pt") as file:
            file.get_tensors()

    def save_twice_awaited():
        save = headrace.save_async(TENSORS, saved)
        save.result(), save.result()

    run, data = headrace.Checkpoints(saved.parent / "run"), saved.read_bytes()
    jobs = [
        *(("load", lambda job=job: job(saved)) for job in JOBS.values()),
        ("load", iterate(saved)),
        ("load", open_and_close),
        ("load", lambda: headrace.torch.load(data)),
        ("save", lambda: headrace.torch.save(TENSORS)),
        ("save", lambda: headrace.save(TENSORS, saved)),
        ("save", save_twice_awaited),
        ("save step 4", lambda: run.save(4, TENSORS).result()),
        ("restore step 4", lambda: run.restore({})),
    ]
    caplog.set_level(logging.INFO, "headrace")
    for action, job in jobs:
        caplog.clear()
        job()
        (record,) = (each for each in caplog.records if hasattr(each, "report"))
        assert (record.name, record.levelname, record.report.bytes) == ("headrace", "INFO", 2004000)
        assert record.message.startswith(action)
        assert "2004000 bytes" in record.message


def test_a_fallback_that_affects_the_result_is_a_warning(tmp_path, caplog):
    run = headrace.Checkpoints(tmp_path)
    for step in (2, 1):
        run.save(step, {"w": numpy.ones(1)}).result()
    with pytest.warns(UserWarning, match="rolled back"):
        run.restore({})
    assert [(each.levelname, each.args[0]) for each in caplog.records] == [
        ("WARNING", "stale_step")
    ]


def test_a_program_that_asks_for_no_log_gets_none_and_keeps_its_start_method(python, tmp_path):
    script = """
import contextlib, io, logging, multiprocessing, sys, threading, numpy, headrace
class Terminal(io.StringIO):
    isatty = lambda self: True
with contextlib.redirect_stderr(Terminal()) as terminal:
    headrace.save({"w": numpy.ones(1)}, sys.argv[1])
    logging.getLogger("headrace").warning("unseen")
    assert not terminal.getvalue() and "tqdm" not in sys.modules
    headrace._progress._DELAY = 0
    list(headrace.iter_tensors(sys.argv[1], framework="np"))
assert terminal.getvalue() and threading.active_count() == 1
multiprocessing.set_start_method("spawn")
logging.basicConfig(stream=sys.stdout, level="INFO")
headrace.save_async({"w": numpy.ones(1)}, sys.argv[1])
"""
    assert f"INFO:headrace:save {tmp_path}/m: 8 bytes" in python(script, tmp_path / "m")


def test_the_literal_types_name_what_jobs_accept():
    assert set(typing.get_args(_arguments.FrameworkName)) == _frameworks._MODULES.keys()
    for route in typing.get_args(_arguments.Route):
        _arguments.make_request(verify="auto", require=route, engine=None)
    for job in (headrace.load, headrace.load_into, headrace.save, headrace.File.read):
        assert typing.get_type_hints(job)["require"] == _arguments.Route | None
