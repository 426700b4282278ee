import collections
import copy
import os
import pathlib
import random
import shutil
import subprocess
import sys
import warnings

import files
import jax
import numpy
import pytest
import torch

import headrace

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def run(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


def trainer(seed, device="cpu", width=8):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, width)
    ).to(device)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        weight = state["model"][0].weight
        state["model"](
            torch.arange(32.0, device=weight.device).view(4, 8)
        ).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return copy.deepcopy(state["model"].state_dict())


def damage(step_folder):
    (shard,) = step_folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")


@pytest.mark.parametrize("steps_before", [0, 1])
def test_training_goes_on_as_if_unbroken(steps_before, run, device):
    state, other = trainer(1, device), trainer(2, device)
    train(state, 3)
    run.save(3, state)
    train(other, steps_before)
    addresses = [each.data_ptr() for each in other["model"].parameters()]
    restored = run.restore(other)
    assert (restored.step, restored.report.verified) == (3, True)
    assert addresses == [each.data_ptr() for each in other["model"].parameters()]
    files.assert_same(train(other, 4), train(state, 4))


def test_plain_values_keep_their_types(run):
    values = {
        "scalars": [None, True, 1, 1.0, -0.0, 2**80, 0.1, float("inf"), float("nan"), 1 - 2j],
        "text": ["", "é\ud800\n", b"\x00\xff", bytearray(b"a"), pathlib.Path("a/b")],
        "keys": {1: "int", "1": "text", (1, "a"): "tuple", None: "none", 2.5: "float"},
        "containers": [(), (1, [2, (3,)]), {4}, frozenset([5]), collections.deque([6], 3)],
        "mappings": [collections.OrderedDict(b=1, a=2), collections.Counter([7, 7]), {"tensor": 1}],
        "numpy": [numpy.float32(0.1), numpy.float64(0.1), numpy.int8(-3), numpy.bool_(True)],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
    }
    wanted = repr(values)
    pending = run.save(0, values)
    values["scalars"].clear()
    pending.result()
    assert run.restore(state := {}).step == 0
    assert repr(state) == wanted


def test_random_generators(run, device):
    generators = [
        torch.Generator(device),
        random.Random(1),
        numpy.random.default_rng(1),
        numpy.random.RandomState(1),
        random,
        numpy.random,
        torch.default_generator,
    ]

    def draw():
        return [
            torch.rand(1, generator=each, device=each.device).item()
            if isinstance(each, torch.Generator)
            else each.random()
            for each in generators
        ]

    draw()
    run.save(1, generators)
    wanted = draw()
    run.restore(generators)
    assert draw() == wanted


def test_tensors_are_filled_in_place_or_made_anew(run, device):
    matrix = torch.randn(4, 6, device=device)
    saved = {"a": matrix, "tied": matrix, "a.b": matrix.t(), "n": {"c": numpy.arange(3)}}
    saved["pair"] = Pair(jax.numpy.arange(4.0), matrix[::2])
    assert run.save(1, saved).result().bytes == 96 + 96 + 24 + 16 + 48
    run.restore(fresh := {})
    assert fresh["a"] is fresh["tied"]
    assert fresh["a"].device == matrix.device
    assert isinstance(fresh["pair"][0], jax.Array)

    strided, untied, inner = torch.zeros(6, 4, device=device).t(), torch.zeros(4, 6), {"old": 1}
    state = {"a": strided, "tied": untied, "n": inner, "pair": Pair(jax.numpy.zeros(4), None)}
    run.restore(state)
    for each in (fresh, state):
        assert each["n"].keys() == {"c"}
        assert each["n"]["c"].tolist() == [0, 1, 2]
        assert each["pair"][0].tolist() == [0, 1, 2, 3]
        assert torch.equal(each["a.b"], matrix.t())
    assert state["n"] is inner
    assert torch.equal(state["pair"].right, matrix[::2])
    assert torch.equal(strided, matrix)
    assert torch.equal(untied, matrix.cpu())


def with_optimizer(state):
    return state | {"optimizer": torch.optim.AdamW(state["model"][0].parameters())}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda state: state | {"ema": torch.zeros(1)}, "'ema' cannot be restored"),
        (lambda state: state | {"epoch": 0}, "'epoch' cannot be restored"),
        (lambda state: state | {"model": state["model"][:2]}, "lacks the saved '2.weight'"),
        (lambda state: state | {"last": torch.zeros(3)}, r"shape \[3\]"),
        (lambda state: state | {"last": torch.zeros(2, dtype=torch.int32)}, "is I32"),
        (lambda state: state | {"last": state["first"]}, "tied to 'first'"),
        (lambda state: state | {"last": torch.zeros(2, device="meta")}, "meta"),
        (lambda state: state | {"value": torch.zeros(2)}, "saved as a plain value"),
        (lambda state: state | {"last": {"w": torch.zeros(2)}}, "'last' cannot be restored"),
        (with_optimizer, r"groups have \[2\] parameters"),
        (lambda state: list(state.values()), "saved as a dict"),
    ],
)
def test_a_state_that_does_not_fit_is_left_as_it_was(change, text, run):
    run.save(1, {"first": torch.ones(2), "value": 1} | trainer(1) | {"last": torch.ones(2)})
    state = {"first": torch.zeros(2), "value": 0} | trainer(2)
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(headrace.MismatchError, match=text):
        run.restore(change(state))
    assert not state["first"].any()
    files.assert_same(state["model"].state_dict(), before)


def test_what_would_need_pickle_is_refused_at_the_call(run):
    loop = []
    loop.append(loop)
    for state, text in (({"a": [object()]}, "'a.0' is of type object"), (loop, "holds itself")):
        with pytest.raises(headrace.ArgumentError, match=text):
            run.save(1, state)
    for step in (-1, 1.5, "1", True):
        with pytest.raises(headrace.ArgumentError, match="the step"):
            run.save(step, {})
    assert (run.steps(), run.restore({})) == ([], None)
    with pytest.raises(FileNotFoundError, match="no step 4"):
        run.restore({}, 4)


def test_damaged_steps_are_passed_over_with_a_warning(run, tmp_path, device):
    for step in (1, 2, 3):
        run.save(
            step, {"a": torch.full((9,), step), "b": torch.full((9,), step), "n": step}
        ).result()
    damage(tmp_path / "run/step-000000003")
    next(tmp_path.glob("run/step-000000002/*.safetensors")).unlink()
    state = {"a": torch.zeros(9, dtype=torch.int64, device=device), "n": 0}
    with pytest.raises(headrace.ChecksumError, match="'b' is damaged"):
        run.restore(state, 3)
    assert (state["a"].sum(), state["n"]) == (0, 0)
    with pytest.warns(UserWarning, match="Step [23] was passed over") as caught:
        restored = run.restore(state)
    assert (len(caught), state["a"].sum(), state["b"].sum(), state["n"]) == (2, 9, 9, 1)
    codes = [reason["code"] for reason in restored.report.fallbacks]
    assert (restored.step, codes.count("damaged_step")) == (1, 2)
    damage(tmp_path / "run/step-000000001")
    with pytest.raises(headrace.ChecksumError, match="step-000000003"):
        run.restore(state)


def test_keep_counts_from_the_saved_step_and_spares_the_users_files(tmp_path):
    run = headrace.Checkpoints(tmp_path, keep=2)
    run.save(5, {}).result()
    (notes := tmp_path / "step-000000005/notes.txt").write_text("mine")
    for step in (9, 100, 10):
        run.save(step, {}).result()
    assert run.steps() == [9, 10, 100]
    assert os.listdir(notes.parent) == ["notes.txt"]


def test_shards_spread_over_drives_and_a_copy_never_removes_them(tmp_path):
    drives = [tmp_path / "one", tmp_path / "two"]
    run = headrace.Checkpoints(tmp_path / "run", 1, drives=drives)
    saved = {f"t{i}": torch.randn(100_000) for i in range(6)}
    for step in (1, 2):
        run.save(step, saved).result()
    assert [[path.stat().st_size for path in drive.iterdir()] for drive in drives] == [
        [1204096]
    ] * 2
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    headrace.Checkpoints(tmp_path / "copy", 1).save(3, {}).result()
    headrace.Checkpoints(tmp_path / "run").restore(state := {})
    files.assert_same(state, saved)


def test_a_failed_save_is_raised_by_the_next(tmp_path):
    (tmp_path / "file").touch()
    run = headrace.Checkpoints(tmp_path / "file/run")
    run.save(1, {})
    with pytest.raises(OSError, match="earlier one failed"):
        run.save(2, {})


def test_a_hundred_rotations_leave_memory_and_descriptors_flat(python, tmp_path, device):
    script = """
import os, re, sys, threading, torch, headrace
state = [torch.ones(1 << 20, device=sys.argv[2]), *(torch.ones(9) for _ in range(200))]
run = headrace.Checkpoints(sys.argv[1], keep=2)
for steps in (range(20), range(20, 120)):
    for step in steps:
        run.save(step, state)
        if step % 10 == 9:
            run.restore(state)
    for thread in threading.enumerate()[1:]:
        thread.join()
    kib = re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(kib, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))
"""
    # Slots and I/O threads come into use one by one, so both are kept few.
    settings = (
        "import os; os.environ.update(HEADRACE_PINNED_BUDGET='4MiB', HEADRACE_QUEUE_DEPTH='2')"
    )
    before, after = (
        list(map(int, line.split()))
        for line in python(settings + script, tmp_path, device).splitlines()
    )
    assert after[0] - before[0] < 8000
    assert after[1] == before[1]
    assert after[2] <= before[2] + 4
    assert sorted(os.listdir(tmp_path)) == ["step-000000118", "step-000000119"]


def test_the_example_resumes_bit_for_bit_after_a_kill(tmp_path, kill_and_resume):
    kill_and_resume("train.py")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ends = [
            headrace.load(tmp_path / name / "step-000000300", "cpu")
            for name in ("unbroken", "killed")
        ]
    files.assert_same(*ends)
    assert ends[0].metadata == ends[1].metadata


def test_a_step_that_links_to_another_run_is_never_changed(tmp_path):
    earlier, run = headrace.Checkpoints(tmp_path / "a"), headrace.Checkpoints(tmp_path / "b", 1)
    earlier.save(1, {"t": torch.ones(2)}).result()
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-000000001").symlink_to(tmp_path / "a/step-000000001")
    assert run.restore({}).step == 1
    with pytest.raises(OSError, match="is a link"):
        run.save(1, {}).result()
    run.save(2, {}).result()
    assert (os.listdir(tmp_path / "b"), earlier.restore({}).step) == (["step-000000002"], 1)


def test_a_lost_manifest_and_a_shard_with_no_tensors_count_as_damage(tmp_path):
    run = headrace.Checkpoints(tmp_path / "run", drives=[tmp_path / "a", tmp_path / "b"])
    for step in (1, 2, 3):
        run.save(step, {"t": torch.ones(2)}).result()
    (tmp_path / "run/step-000000003/headrace.json").unlink()
    next(tmp_path.glob("run/step-000000002/*-00002-of-*")).write_bytes(b"junk")
    with pytest.warns(UserWarning, match="Step [23] was passed over") as caught:
        assert (run.restore({}).step, len(caught)) == (1, 2)


def test_a_restore_follows_another_process_that_rotates(tmp_path):
    script = """
import sys, numpy, headrace
run = headrace.Checkpoints(sys.argv[1], keep=1)
for step in range(1, 150):
    run.save(step, {"t": numpy.full(3, step)})
"""
    run = headrace.Checkpoints(tmp_path)
    run.save(0, {"t": numpy.full(3, 0)}).result()
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as saver:
        while saver.poll() is None:
            assert run.restore(state := {}).step == state["t"][0]
    assert run.steps() == [149]


TOUCH_FOR_EVER = """
import os, sys
print(flush=True)
while True:
    os.utime(sys.argv[1])
"""


def test_a_step_that_is_touched_while_it_is_read_is_not_taken_for_damaged(tmp_path):
    run = headrace.Checkpoints(tmp_path)
    for step in (1, 2):
        run.save(step, {"t": torch.ones(1 << 24)}).result()
    (shard,) = tmp_path.glob("step-000000002/*.safetensors")
    with subprocess.Popen(
        [sys.executable, "-c", TOUCH_FOR_EVER, shard], stdout=subprocess.PIPE
    ) as toucher:
        try:
            toucher.stdout.readline()
            with pytest.raises(headrace.StorageError, match="was changed"):
                all(run.restore({}).step == 2 for _ in range(1000))
        finally:
            toucher.kill()
