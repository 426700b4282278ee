"""No record comes twice: across ranks, epochs, DataLoader workers and Lightning's loop."""

import contextlib
import itertools
import pickle
import warnings

import numpy
import pytest
import torch
from accelerate.data_loader import IterableDatasetShard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import headrace

RECORDS = 103
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning", "ignore:os.fork"
)


@pytest.fixture
def make(tmp_path):
    numpy.save(tmp_path / "numbers.npy", numpy.arange(RECORDS))

    def dataset(batch_size=10, **arguments):
        return headrace.Dataset(tmp_path / "numbers.npy", batch_size, device="cpu", **arguments)

    return dataset


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def order_of(data, epoch):
    data.set_epoch(epoch)
    return flat(data)


@contextlib.contextmanager
def group(rank, world_size):
    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=world_size
    )
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_the_rank_comes_from_the_group_when_the_loop_starts(make):
    early, sized, whole = make(), make(world_size=4), make(world_size=1)
    batches = iter(early)
    with group(2, 4):
        assert flat(batches) == flat(sized) == flat(make()) == list(range(50, 75))
        assert (len(early), early.state_dict()["world_size"]) == (3, 4)
        assert len(flat(whole)) == RECORDS
        with pytest.raises(headrace.ArgumentError, match="give a rank"):
            make(world_size=2)
    with pytest.raises(headrace.ArgumentError, match="give a rank"):
        flat(make(world_size=2))


def test_the_rank_comes_from_the_processes_of_jax(make, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_index", lambda: 2)
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert flat(make()) == list(range(50, 75))


def test_a_running_loop_keeps_its_rank(make):
    data = make()
    batches = iter(data)
    first = next(batches)
    with group(1, 2):
        assert (len(data), data.state_dict()["position"]) == (11, 10)
        assert flat([first, *batches]) == list(range(RECORDS))


def test_a_state_that_is_loaded_before_the_group_exists_resumes_in_it(make):
    data = make()
    data.load_state_dict(data.state_dict() | {"position": 11})
    with group(1, 2):
        assert flat(data) == list(range(57, RECORDS))
        first = make(shuffle=True)
        rest, state = flat(first)[20:], first.state_dict() | {"epoch": 0, "position": 20}
    again = resumed_from(make, state)
    with group(1, 2):
        assert flat(again) == rest


def test_the_rank_comes_from_the_launcher_until_there_is_a_group(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(flat(make())) == RECORDS
    monkeypatch.setenv("RANK", "1")
    data = make()
    assert flat(data) == flat(make(world_size=2)) == list(range(51, 102))
    assert flat(make(rank=0)) == list(range(51))
    with group(3, 4):
        assert flat(data) == list(range(75, 100))
    monkeypatch.setenv("RANK", "-1")
    assert len(flat(make())) == RECORDS
    for rank in ("2", "first"):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(headrace.ArgumentError, match=f"RANK '{rank}' and WORLD_SIZE '2'"):
            make()
        assert len(flat(make(world_size=1))) == RECORDS


@pytest.mark.parametrize("drop_last", [False, True])
def test_only_a_finished_loop_advances_the_epoch(make, drop_last):
    data, other = (make(shuffle=True, drop_last=drop_last) for _ in "12")
    orders = [order_of(other, epoch) for epoch in range(3)]
    assert len(set(map(tuple, orders))) == 3
    assert flat(itertools.islice(data, 2)) == orders[0][:20]
    assert flat(data) == orders[0]
    other.load_state_dict(data.state_dict())
    assert data.epoch == other.epoch == 1
    assert flat(itertools.islice(data, len(data))) == flat(other) == orders[1]
    assert flat(data) == orders[2]


def test_an_iterator_that_has_not_started_follows_the_epoch_and_the_state(make):
    data, wanted = make(shuffle=True), order_of(make(shuffle=True), 5)
    batches = iter(data)
    data.set_epoch(5)
    assert flat(batches) == wanted
    batches = iter(data)
    data.load_state_dict(data.state_dict() | {"epoch": 5, "position": 30})
    data.set_epoch(5)
    assert flat(batches) == wanted[30:]


class Wrapper(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches()


def loader(batches, workers, **arguments):
    context = "fork" if workers else None
    return DataLoader(
        Wrapper(batches), None, num_workers=workers, multiprocessing_context=context, **arguments
    )


def batch_set(batches):
    return sorted(batch.tolist() for batch in batches)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_workers_divide_the_batches_of_each_epoch(make, workers, persistent):
    data, alone = (make(shuffle=True, rank=1, world_size=2) for _ in "12")
    for each in (data, alone):
        each.load_state_dict(each.state_dict() | {"epoch": 4, "position": 10})
    batches = loader(lambda: data, workers, persistent_workers=persistent)
    assert batch_set(batches) == batch_set(alone)
    assert batch_set(itertools.islice(batches, len(data))) == batch_set(alone)
    assert batch_set(batches) == batch_set(alone)
    assert data.epoch == 7
    for each in (data, alone):
        each.set_epoch(2)
    assert batch_set(batches) == batch_set(alone)
    for each in (data, alone):
        each.load_state_dict(each.state_dict() | {"epoch": 1, "position": 30})
    assert batch_set(batches) == batch_set(alone)


def state_after(data, batches, count):
    return flat(itertools.islice(batches, count)), data.state_dict()


def resumed_from(make, state):
    data = make(shuffle=True)
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_saved_behind_workers_resumes_with_the_next_batch(make, persistent):
    data = make(shuffle=True)
    batches = loader(lambda: data, 3, persistent_workers=persistent)
    flat(batches)
    seen, states = [], [data.state_dict()]
    for batch in batches:
        seen.append(batch.tolist())
        states.append(data.state_dict())
    for taken, state in enumerate(states[:-1]):
        assert batch_set(again := resumed_from(make, state)) == sorted(seen[taken:])
        assert flat(again) == order_of(make(shuffle=True), 2)
    assert (states[-1]["epoch"], states[-1]["position"]) == (2, 0)
    again = resumed_from(make, states[4])
    assert [batch.tolist() for batch in loader(lambda: again, 3)] == seen[4:]

    again = resumed_from(make, states[2])
    some, state = state_after(again, loader(lambda: again, 2), 3)  # the loop has been left
    assert sorted(seen[0] + seen[1] + some + flat(resumed_from(make, state))) == [*range(RECORDS)]


@pytest.mark.parametrize("endless", [False, True])
def test_a_state_saved_behind_workers_resumes_at_another_world_size(make, endless):
    def taken_by(state, rank, world_size, count):
        data = make(4, shuffle=True, rank=rank, world_size=world_size)
        data.load_state_dict(state)
        epochs = itertools.repeat(data) if endless else [data]
        return state_after(data, loader(lambda: itertools.chain.from_iterable(epochs), 2), count)

    state, seen = make(shuffle=True).state_dict(), []
    for world_size, count in [(1, 25 + 26 if endless else 5), (2, 0 if endless else 3)]:
        results = [taken_by(state, rank, world_size, count) for rank in range(world_size)]
        seen += [number for numbers, _ in results for number in numbers]
        state = results[0][1]
    assert sorted(seen + flat(resumed_from(make, state))) == sorted(
        [*range(RECORDS)] * (1 + endless)
    )


def test_a_copy_goes_on_from_the_same_place(make):
    data = make(shuffle=True, dtype=torch.float32, engine=headrace.Engine())
    data.set_epoch(3)
    batches = iter(data)
    next(batches)
    copy = pickle.loads(pickle.dumps(data))
    assert flat(copy) == flat(batches)
    assert flat(copy) == flat(data)
    early = pickle.dumps(make(shuffle=True))
    with group(1, 2):
        assert flat(pickle.loads(early)) == flat(make(shuffle=True))


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [(0, None, False), (2, "fork", False), (1, "spawn", False), (2, "forkserver", True)],
)
def test_a_dataloader_takes_the_dataset_itself(make, workers, context, persistent):
    with group(1, 2):
        data, alone = make(shuffle=True), make(shuffle=True)
        batches = DataLoader(
            data,
            None,
            num_workers=workers,
            multiprocessing_context=context,
            persistent_workers=persistent,
        )
        assert len(batches) == len(data)
        assert batch_set(batches) == batch_set(alone)
        some, state = state_after(data, batches, 3)
        assert sorted(some + flat(resumed_from(make, state))) == sorted(flat(alone))


def test_a_state_counts_the_batches_that_a_wrapper_joins(make):
    data = make(shuffle=True)
    batches = DataLoader(
        Wrapper(lambda: data),
        2,
        num_workers=2,
        collate_fn=torch.cat,
        multiprocessing_context="fork",
    )
    some, state = state_after(data, batches, 3)
    assert sorted(some + flat(resumed_from(make, state))) == list(range(RECORDS))


def test_a_state_holds_workers_that_are_in_different_epochs(make):
    data = make(shuffle=True)
    endless = loader(lambda: itertools.chain.from_iterable(itertools.repeat(data)), 2)
    some, state = state_after(data, endless, 22)  # the workers have 6 and 5 batches in an epoch
    rest = flat(again := resumed_from(make, state))
    assert (sorted(some + rest), again.epoch) == (sorted(3 * list(range(RECORDS))), 3)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_a_loader_that_is_cut_short_advances_the_epoch_unless_it_peeked(make, workers, persistent):
    data = make(shuffle=True)
    batches = loader(lambda: data, workers, persistent_workers=persistent)
    next(iter(batches))
    for epoch in range(3):
        assert flat(itertools.islice(batches, 2)) == order_of(make(shuffle=True), epoch)[:20]


def test_workers_go_on_after_a_state_at_the_end_of_an_epoch(make):
    data = resumed_from(make, make(shuffle=True).state_dict() | {"position": RECORDS})
    batches = loader(lambda: data, 1)
    assert (flat(batches), flat(batches)) == ([], order_of(make(shuffle=True), 1))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_agree_on_the_epoch_after_a_loop_is_left(make, persistent):
    data = make(40, shuffle=True)  # the second worker finishes with its first batch
    batches = loader(lambda: data, 2, persistent_workers=persistent, prefetch_factor=1)
    next(iter(batches))
    assert sorted(flat(batches)) == list(range(RECORDS))


def test_a_dataset_that_a_worker_makes_is_divided_once(make):
    assert sorted(flat(loader(make, 2))) == list(range(RECORDS))
    by_hand = loader(lambda: make(rank=get_worker_info().id, world_size=2), 2)
    assert sorted(flat(by_hand)) == list(range(102))
    assert len(flat(loader(lambda: make(world_size=1), 2))) == 2 * RECORDS
    with group(1, 2):
        assert sorted(flat(loader(lambda: make(rank=1, world_size=2), 2))) == list(range(51, 102))


def test_code_that_may_divide_the_records_itself_must_say_so(make):
    data = make()

    def every_other_batch():
        return itertools.islice(data, get_worker_info().id, None, 2)

    def choose_files(_):
        get_worker_info().dataset.files = []

    for batches in (loader(every_other_batch, 2), loader(make, 2, worker_init_fn=choose_files)):
        with pytest.raises(headrace.ArgumentError, match="get_worker_info"):
            flat(batches)


def test_accelerate_gets_every_record_or_an_error(make):
    def shard_of(data):
        return flat(IterableDatasetShard(data, num_processes=2, process_index=0, drop_last=True))

    with group(0, 2):
        with pytest.raises(headrace.ArgumentError, match="world_size=1"):
            shard_of(make(1))
        assert shard_of(make(1, world_size=1)) == list(range(0, RECORDS - 1, 2))


def test_a_worker_resumes_from_its_own_state(make):
    def interrupted():
        first, second = make(), make()
        yield from itertools.islice(first, 2)
        second.load_state_dict(first.state_dict())
        yield from second

    assert sorted(flat(loader(interrupted, 2))) == list(range(RECORDS))


@pytest.fixture
def fit(tmp_path):
    """Trains with Lightning, and gives the records of each epoch."""
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {}

        def training_step(self, batch):
            self.seen.setdefault(self.current_epoch, []).extend(batch.tolist())
            return self.weight * 2

        def validation_step(self, batch):
            self.seen.setdefault("validation", []).extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run(data, resume=None, every=None, held_out=None, **arguments):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / "run", "{step}", save_top_k=-1, every_n_train_steps=every
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=saver, **quiet, **arguments
        )
        checkpoint = resume and tmp_path / f"run/step={resume}.ckpt"
        trainer.fit(model := Model(), data, held_out, ckpt_path=checkpoint)
        return model.seen

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield run


def test_lightning_gets_a_new_order_in_each_epoch(make, fit):
    wanted = {epoch: order_of(make(shuffle=True), epoch) for epoch in range(3)}
    assert fit(make(shuffle=True)) == wanted
    assert fit(make((10, 20), shuffle=True)) == wanted
    assert fit(make(shuffle=True), limit_train_batches=2) == {k: v[:20] for k, v in wanted.items()}
    data = make(shuffle=True)
    assert fit(DataLoader(Wrapper(lambda: data), None)) == wanted


@pytest.mark.parametrize(("every", "step"), [(None, 11), (11, 11), (7, 14)])
def test_lightning_resumes_with_the_next_batch(make, fit, every, step):
    whole = fit(make(shuffle=True), every=every)
    resumed = fit(make(shuffle=True), resume=step, every=every)
    assert resumed == {1: whole[1][10 * (step - 11) :], 2: whole[2]}


@pytest.mark.parametrize("workers", [None, 0, 1])
@pytest.mark.parametrize("limit", [1, 3])
def test_a_wrapped_dataset_follows_the_epoch_of_lightning(make, fit, workers, limit):
    def wrapped():
        data = make(shuffle=True)
        return Wrapper(lambda: data) if workers is None else loader(lambda: data, workers)

    wanted = {epoch: order_of(make(shuffle=True), epoch)[: 10 * limit] for epoch in range(3)}
    assert fit(wrapped(), limit_train_batches=limit) == wanted
    del wanted[0]
    assert fit(wrapped(), resume=limit, limit_train_batches=limit) == wanted


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_resumes_a_loader_that_has_no_length(make, fit, workers):
    """Lightning takes each batch of such a loader one step early."""

    def stateful():
        data = make(shuffle=True)
        batches = loader(lambda: data, workers)
        batches.state_dict, batches.load_state_dict = data.state_dict, data.load_state_dict
        return batches

    whole = fit(stateful(), every=7)
    assert fit(stateful(), resume=14, every=7) == {1: whole[1][30:], 2: whole[2]}


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(("limit", "step"), [(None, 11), (3, 3)])
def test_lightning_resumes_a_loader_after_an_epochs_last_step(
    make, fit, workers, persistent, limit, step
):
    def run(**arguments):
        data = make(shuffle=True)
        batches = loader(lambda: data, workers, persistent_workers=persistent)
        return fit(batches, every=step, limit_train_batches=limit, **arguments)

    whole = run()
    assert run(resume=step) == {1: whole[1], 2: whole[2]}


@pytest.mark.parametrize(("workers", "limit"), [(0, None), (0, 5), (2, 5)])
def test_lightning_cannot_resume_in_mid_epoch_without_a_state(make, fit, workers, limit):
    def run(state=None, **arguments):
        data = make(shuffle=True)
        if state:
            data.load_state_dict(state)
        return fit(loader(lambda: data, workers), every=7, limit_train_batches=limit, **arguments)

    whole = run()
    with pytest.raises(headrace.ArgumentError, match="give the DataLoader"):
        run(resume=7)
    assert run(make(shuffle=True).state_dict(), resume=7)[2] == whole[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_resumes_a_dataloader_of_the_dataset_itself(make, fit, workers):
    def run(**arguments):
        return fit(DataLoader(make(shuffle=True), None, num_workers=workers), every=7, **arguments)

    whole = run()
    assert run(resume=14) == {1: whole[1][30:], 2: whole[2]}


def test_lightning_validates_on_a_dataset(make, fit):
    seen = fit(make(), held_out=make(), num_sanity_val_steps=0)
    assert seen["validation"] == 3 * list(range(RECORDS))


def test_a_worker_finds_its_loop_while_garbage_starts_threads(python):
    script = """
import faulthandler, gc, threading, types
from headrace._dataset_loaders import Channel
faulthandler.dump_traceback_later(60, exit=True)

class Garbage:
    def __del__(self):
        threading.Thread().start()

def _worker_loop(fetcher):
    channel, found = types.SimpleNamespace(_fetcher=None), 0
    for threshold in range(1, 30):
        gc.collect(0)
        gc.set_threshold(threshold)
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        found += Channel.enter_loop(channel)
    return found

print(_worker_loop(object()))
gc.collect()
"""
    assert python(script) == "1"
