"""Objects and values whose state is easy to restore wrongly."""

import collections
import random

import jax
import numpy
import pytest
import torch

import headrace


@pytest.fixture
def restore(tmp_path):
    def from_saved(saved, state):
        run = headrace.Checkpoints(tmp_path)
        run.save(1, saved)
        run.restore(state)
        return state

    return from_saved


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_objects_own_tensors_are_not_written_behind_its_back(restore):
    class Buffer(Holder):
        def load_state_dict(self, state):
            self.state["b"].zero_().add_(state["b"])

    dataset = torch.arange(8)
    state = [Buffer(b=torch.ones(4)), Holder(batch=dataset[:2])]
    restore([Buffer(b=torch.full((4,), 7.0)), Holder(batch=dataset[4:6])], state)
    assert state[0].state["b"].tolist() == [7] * 4
    assert (state[1].state["batch"].tolist(), dataset.tolist()) == ([4, 5], list(range(8)))


def test_a_load_hook_relaxes_only_its_own_module(restore):
    def build(outputs):
        normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
        return torch.nn.Sequential(normed, torch.nn.Linear(4, outputs))

    saved, other = build(3), build(5)
    before = other[0].weight.clone()
    with pytest.raises(headrace.MismatchError, match=r"1\.weight"):
        restore(saved, other)
    assert torch.equal(other[0].weight, before)
    assert torch.equal(restore(saved, build(3))[0].weight, saved[0].weight)


def test_a_lazy_module_and_a_tensor_that_was_none(restore):
    def build(best):
        model = torch.nn.LazyLinear(2)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "best": best}

    saved = build(None)
    saved["model"](torch.ones(3)).sum().backward()
    saved["optimizer"].step()
    state = restore(saved, build(torch.ones(())))
    assert torch.equal(state["model"].weight, saved["model"].weight)
    assert state["best"] is None


def test_extra_state_may_change_its_size(restore):
    class Growing(torch.nn.Module):
        seen = torch.zeros(0)

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    saved = Growing()
    saved.seen = torch.ones(5)
    assert restore(saved, Growing()).seen.tolist() == [1] * 5


def test_containers_keep_their_behaviour_and_their_objects(restore):
    class Meter(dict):
        total = 0

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def build(value):
        meter = Meter()
        meter.total = value
        counts = collections.defaultdict(int, {"a": value})
        return [meter, Holder(counts=counts), collections.deque([Holder(n=value)])]

    meter, holder, queue = restore(build(5), build(0))
    holder.state["counts"]["new"] += 1
    assert (meter.total, queue[0].state) == (5, {"n": 5})
    assert holder.state["counts"] == {"a": 5, "new": 1}


def test_what_cannot_take_its_state_is_refused_beforehand(restore):
    def adam(*sizes):
        parameters = [torch.nn.Parameter(torch.ones(size)) for size in sizes]
        optimizer = torch.optim.Adam(parameters)
        sum(each.sum() for each in parameters).backward()
        optimizer.step()
        return optimizer

    for saved, current, text in (
        (None, torch.Generator(), "saved as a scalar"),
        (Holder(rng=random.Random()), Holder(rng=None), "none to restore"),
        (adam(2, 3), adam(3, 2), r"parameter 0 has shape \[3\]"),
        (jax.numpy.ones(2), jax.numpy.ones(2, "int32"), "is I32"),
    ):
        first = torch.zeros(1)
        with pytest.raises(headrace.MismatchError, match=text):
            restore([torch.ones(1), saved], [first, current])
        assert not first.any()


def test_jax_keeps_its_types(restore):
    saved = [jax.numpy.asarray(2.0), jax.random.key(7), numpy.ones(2, "float32")]
    state = [jax.numpy.asarray(0.0), jax.random.key(0), jax.numpy.zeros(2, "bfloat16")]
    weak, key, converted = restore(saved, state)
    assert (weak * converted).dtype == "bfloat16"
    assert (weak * converted).tolist() == [2, 2]
    assert jax.random.uniform(key) == jax.random.uniform(saved[1])
    with pytest.raises(headrace.ArgumentError, match="in place"):
        restore(converted, converted)


def test_a_step_that_is_replaced_meanwhile_is_restored_as_it_was(tmp_path):
    class Meddler(Holder):
        def state_dict(self):
            run.save(1, {"meddler": {}, "n": 2, "w": torch.full((3,), 2)}).result()
            return {}

    run = headrace.Checkpoints(tmp_path)
    run.save(1, {"meddler": {}, "n": 1, "w": torch.full((3,), 1)})
    run.restore(state := {"meddler": Meddler()})
    assert (state["n"], state["w"].tolist()) == (1, [1, 1, 1])


def test_plain_values_too_large_to_read_back_are_refused(tmp_path):
    run = headrace.Checkpoints(tmp_path, keep=1)
    run.save(1, {})
    for size in (100_000_001, 99_999_950):  # the second passes the limit only in its manifest
        with pytest.raises(headrace.ArgumentError, match="keep large values in tensors"):
            run.save(2, ["x" * size]).result()
    assert run.restore({}).step == 1
