"""A failed save that the program never saw makes its exit status non-zero."""

import subprocess
import sys

import pytest

START = """
import atexit, contextlib, multiprocessing, sys, threading, numpy, headrace
tensors = {"w": numpy.ones(4)}
def fail():
    return headrace.Checkpoints("file/run").save(1, tensors)
def see(save):
    with contextlib.suppress(OSError):
        save.result()
def in_worker(method, work):
    worker = multiprocessing.get_context(method).Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
def fail_and_see():
    see(fail())
def fail_and_go_on():
    fail()
    threading.Thread(target=lambda: (threading.main_thread().join(), print("last words"))).start()
"""

DROPPED_FILE = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
file = headrace.open("data", "w")
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
file.write(bytes(8 << 20))
"""


@pytest.fixture
def ending(tmp_path):
    def run(body):
        (tmp_path / "file").touch()
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        (tmp_path / "main.py").write_text(f"{START}if __name__ == '__main__':\n{lines}")
        command = [sys.executable, "main.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("fail()", 1),
        ("fail(); sys.exit(0)", 1),
        ("fail(); sys.exit(3)", 3),
        ("headrace.save_async(tensors, 'file/model')", 1),
        ("atexit.register(fail)", 1),
        ("in_worker('fork', fail)", 1),
        ("in_worker('forkserver', fail)", 1),
        ("in_worker('spawn', fail)", 1),
    ],
)
def test_an_unseen_failure_is_printed_once_and_fails_the_process(body, status, ending):
    done = ending(body)
    assert (done.returncode, done.stderr.count("the save failed")) == (status, 1), done.stderr


@pytest.mark.parametrize(
    "body",
    [
        "see(fail())",
        "atexit.register(see, fail())",
        "fail()\nwith contextlib.suppress(OSError): headrace.save(tensors, 'next')",
        "in_worker('fork', fail_and_see)",
    ],
)
def test_a_failure_that_the_program_saw_leaves_the_status_alone(body, ending):
    done = ending(body)
    assert done.returncode == 0, done.stderr


def test_the_rest_of_the_exit_still_happens(ending, tmp_path):
    done = ending("fail(); atexit.register(headrace.save, tensors, 'last'); print('buffered')")
    assert (done.returncode, done.stdout, (tmp_path / "last").exists()) == (1, "buffered\n", True)
    done = ending("in_worker('fork', fail_and_go_on)")
    assert (done.returncode, done.stdout) == (1, "last words\n")


def test_a_failed_write_to_a_file_that_was_left_open(ending):
    done = ending(DROPPED_FILE)
    assert (done.returncode, "never closed" in done.stderr) == (1, True), done.stderr


DISTRIBUTED = """
import torch, torch.distributed.checkpoint as dcp, headrace.dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

class Failing(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        raise ValueError("no plan")

def start(folder, **options):
    writer = headrace.dcp.Writer(folder)
    return dcp.async_save({"t": torch.ones(2)}, storage_writer=writer, **options)

def raised(future):
    with contextlib.suppress(dcp.CheckpointException):
        future.result()

stager = lambda: DefaultStager(StagingOptions(False, False, False, False))
for work in (
    lambda: start("sound"),
    lambda: raised(start("file/a")),
    lambda: start("file/b").exception(),
    lambda: raised(start("file/c", async_stager=stager())),
    lambda: start("file/d", async_stager=stager()),
    lambda: start("e", planner=Failing()),
):
    try:
        in_worker("fork", work)
    except SystemExit as ended:
        print(ended.code, flush=True)
start("file/last")
"""


def test_a_distributed_save_counts_as_seen_once_its_future_is_asked(ending):
    done = ending(DISTRIBUTED)
    assert (done.stdout.split(), done.returncode) == (list("000011"), 1), done.stderr
    assert "file/last: the save failed" in done.stderr
