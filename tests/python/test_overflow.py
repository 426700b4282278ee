"""A finite value that does not fit the dtype of its target is an error."""

import jax
import pytest
import torch
import torch.distributed.checkpoint as dcp

import headrace
import headrace.dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def checkpoints(tmp_path):
    return headrace.Checkpoints(tmp_path / "run")


@pytest.mark.parametrize(
    ("stored", "target", "largest_that_fits"),
    [
        (torch.float32, torch.float16, 65520 - 2**-8),
        (torch.bfloat16, torch.float16, 65280),
        (torch.float32, torch.bfloat16, float.fromhex("0x1.fefffep127")),
        (torch.float64, torch.float32, float.fromhex("0x1.fffffefffffffp127")),
        (torch.float64, torch.float16, 65520 - 2**-37),
        (torch.float32, torch.float8_e5m2, 61440 - 2**-8),
        (torch.float32, torch.float8_e4m3fn, 464),
        (torch.float32, torch.float8_e4m3fnuz, 248 - 2**-16),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_load_into_fails_from_the_first_value_that_does_not_fit(
    stored, target, largest_that_fits, sign, path, device
):
    values = torch.zeros(3000, dtype=stored)
    values[2500] = sign * largest_that_fits
    targets = {name: torch.zeros(3000, dtype=target, device=device) for name in "ab"}
    headrace.save({"a": values * 0, "b": values}, path)
    headrace.load_into(targets, path)
    assert targets["b"][2500].item() == pytest.approx(sign * torch.finfo(target).max, rel=0.01)
    headrace.save({"a": values * 0, "b": torch.nextafter(values, values * torch.inf)}, path)
    with pytest.raises(headrace.MismatchError, match=r"'b'.*overflows"):
        headrace.load_into(targets, path)


@pytest.mark.parametrize("codec", [None, "ans"])
@pytest.mark.parametrize("is_strided", [False, True])
def test_only_what_is_delivered_counts(codec, is_strided, path, device):
    values = torch.zeros(300, 400)
    values[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    values[299, 7] = 1e6
    headrace.save({"w": values}, path, codec=codec)
    target = torch.zeros(400, 300, dtype=torch.half, device=device)
    target = target.t() if is_strided else target.view(300, 400)
    headrace.load_into({"w": target[:299]}, path, slices={"w": slice(299)})
    assert target[0, 1] == -torch.inf
    with pytest.raises(headrace.MismatchError, match="overflows F16"):
        headrace.load_into({"w": target}, path)


def test_a_dtype_that_is_asked_for_converts_as_torch_does(path, device):
    headrace.save({"w": torch.tensor([1e6])}, path)
    for where in (device, {"": device}):
        assert headrace.load(path, where, dtype="float16")["w"].isinf().all()


@pytest.mark.parametrize("rows", [1, 40])
def test_a_restore_that_would_overflow_changes_nothing(rows, checkpoints, device):
    values = torch.ones(rows, 1 << 20)
    checkpoints.save(1, {"a": torch.ones(2), "w": values})
    values[-1, -1] = 1e6
    checkpoints.save(2, {"a": torch.ones(2), "w": values})
    state = {"a": torch.zeros(2), "w": torch.zeros_like(values, dtype=torch.half, device=device)}
    with pytest.raises(headrace.MismatchError, match=r"'w'.*overflows F16"):
        checkpoints.restore(state)
    assert not any(each.any() for each in state.values())
    checkpoints.restore(state, 1)
    assert all(each.all() for each in state.values())


def test_a_jax_array_that_is_replaced(checkpoints):
    checkpoints.save(1, {"w": jax.numpy.full(2, 1e6)})
    with pytest.raises(headrace.MismatchError, match="overflows F16"):
        checkpoints.restore({"w": jax.numpy.zeros(2, "float16")})


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_an_optimizer_casts_its_state_to_the_parameters_dtype(checkpoints):
    def optimizer(dtype):
        return torch.optim.Adam([torch.nn.Parameter(torch.ones(2, dtype=dtype))])

    saved = optimizer(torch.float32)
    (parameter,) = saved.param_groups[0]["params"]
    parameter.grad = torch.full((2,), 1e5)
    saved.step()
    saved.state[parameter]["step"].fill_(1e6)
    checkpoints.save(1, saved)
    with pytest.raises(headrace.MismatchError, match=r"exp_avg_sq.*overflows F16"):
        checkpoints.restore(optimizer(torch.half))
    if hasattr(torch.optim, "preserve_state_dtype_on_load"):  # PyTorch 2.14 lacks it
        with torch.optim.preserve_state_dtype_on_load():
            checkpoints.restore(half := optimizer(torch.half))
        assert half.state_dict()["state"][0]["exp_avg_sq"].isfinite().all()
    saved.state[parameter]["exp_avg_sq"].fill_(1)
    checkpoints.save(2, saved)
    checkpoints.restore(half := optimizer(torch.half))
    assert half.state_dict()["state"][0]["step"] == 1e6


def hooked(**buffers):
    module = torch.nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("fits", "overflows", "target"),
    [
        (6e4, 7e4, torch.float16),
        (2**31 - 1, 2**31, torch.int32),
        (0, -1, torch.uint8),
        (65504, 65520, torch.float16),
        (127.5, 128.0, torch.int8),
    ],
)
def test_a_module_that_copies_the_tensors_itself(fits, overflows, target, checkpoints):
    module = hooked(b=torch.ones(1, dtype=target))
    checkpoints.save(1, hooked(b=torch.tensor([fits])))
    checkpoints.restore(module)
    assert module.b == torch.tensor([fits]).to(target)
    checkpoints.save(2, hooked(b=torch.tensor([overflows])))
    with pytest.raises(headrace.MismatchError, match="overflows"):
        checkpoints.restore(module)


def test_such_a_module_gets_no_different_tensors_for_tied_ones(checkpoints):
    tied = torch.zeros(2)
    checkpoints.save(1, hooked(a=torch.ones(2), b=torch.full((2,), 2.0)))
    with pytest.raises(headrace.MismatchError, match="tied to 'a'"):
        checkpoints.restore(hooked(a=tied, b=tied))
    checkpoints.save(2, hooked(**dict.fromkeys("ab", torch.ones(2))))
    checkpoints.restore(hooked(a=tied, b=tied))
    assert tied.all()


@pytest.mark.parametrize(("value", "target"), [(1e6, torch.half), (2**40, torch.int32)])
def test_a_distributed_load(value, target, tmp_path, device):
    dcp.save({"w": torch.tensor([value])}, storage_writer=headrace.dcp.Writer(tmp_path))
    state = {"w": torch.zeros(1, dtype=target, device=device)}
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(state, storage_reader=headrace.dcp.Reader(tmp_path))
    assert isinstance(caught.value.failures[0][0], headrace.MismatchError)
