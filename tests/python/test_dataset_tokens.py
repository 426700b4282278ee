"""Token data as other tools write it: documents, `prepare`, and transformers' Trainer."""

import itertools
import json
import os
import struct
import subprocess

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from servers import engine
from test_dataset_contents import llmc
from test_dataset_repeats import group

import headrace

FIRST, LAST = 50256, 7  # the tokens with which each document begins and ends
RANDOM = numpy.random.default_rng(0)
DOCUMENTS = [
    [FIRST, *RANDOM.integers(8, 50_000, size).tolist(), LAST]
    for size in RANDOM.choice([0, 1, 9, 30, 200], 3000)
]
TOKENS = numpy.concatenate(DOCUMENTS).astype("u2")


def write_megatron(prefix):
    """Each document has two sequences, as if it had been split into sentences."""
    lengths = numpy.array([(1, len(each) - 1) for each in DOCUMENTS], "i4").ravel()
    offsets, firsts = 2 * (lengths.cumsum() - lengths), numpy.arange(0, len(lengths) + 1, 2)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    arrays = lengths.tobytes() + offsets.tobytes() + firsts.tobytes()
    prefix.with_suffix(".idx").write_bytes(header + arrays)
    TOKENS.tofile(prefix.with_suffix(".bin"))
    return prefix


def write_arrow(path, values, kind="parquet"):
    table = pyarrow.table({"text": ["x"] * len(values), "input_ids": values})
    path.parent.mkdir(exist_ok=True)
    if kind == "parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=500)
    else:
        with getattr(pyarrow.ipc, f"new_{kind}")(path, table.schema) as writer:
            writer.write_table(table, 500)
    return path


@pytest.fixture(params=["megatron", "served", "llm.c", "raw", "prepared", "packed"])
def corpus(request, tmp_path):
    """The arguments of a Dataset of the documents."""
    arguments = {"shards": tmp_path / "text", "documents": True}
    if request.param == "megatron":
        write_megatron(tmp_path / "text")
    elif request.param == "served":
        web = request.getfixturevalue("web")
        write_megatron(web.folder / "text")
        arguments |= {"shards": f"{web.url}/text.idx", "engine": engine()}
    elif request.param == "llm.c":
        arguments["shards"].write_bytes(llmc(TOKENS))
    elif request.param == "raw":
        TOKENS.tofile(arguments["shards"])
        arguments |= {"documents": LAST, "stored_dtype": "uint16", "drop_partial": True}
    else:
        source = write_arrow(tmp_path / "text.parquet", DOCUMENTS)
        arguments["shards"] = headrace.prepare(source, tmp_path / "text", column="input_ids")
    if request.param == "packed":
        command = [request.getfixturevalue("command"), "pack", tmp_path / "text"]
        subprocess.run([*command, f"{tmp_path}/packed/"], check=True, capture_output=True)
        arguments["shards"] = tmp_path / "packed"
    return arguments


@pytest.mark.parametrize(("shuffle", "overlap"), [(False, 0), (True, 1), ("full", 1)])
def test_documents_are_bounded_as_variable_length_attention_takes_them(
    corpus, device, shuffle, overlap
):
    length, records = 64 if shuffle != "full" else 999, []
    cut = {"record_shape": length, "overlap": overlap, "dtype": torch.int64}
    for batch in headrace.Dataset(batch_size=50, device=device, shuffle=shuffle, **cut, **corpus):
        offsets, longest = batch.pop("cu_seqlens"), batch.pop("max_seqlen")
        (tokens,) = batch.values()
        begins = (tokens == FIRST).index_fill(1, torch.tensor([0], device=device), True)
        assert offsets.tolist() == [*begins.flatten().nonzero()[:, 0].tolist(), tokens.numel()]
        assert (offsets.dtype, offsets.device) == (torch.int32, tokens.device)
        assert (type(longest), longest) == (int, offsets.diff().max())
        records += tokens.tolist()
    wanted = numpy.lib.stride_tricks.sliding_window_view(TOKENS, length)[:: length - overlap]
    assert sorted(records) == sorted(wanted.tolist())


def test_documents_come_in_any_framework(tmp_path):
    pytest.importorskip("jax")
    for framework in ("np", "jax"):
        cut = {"record_shape": 500, "device": "cpu", "framework": framework}
        batch = next(
            iter(headrace.Dataset(write_megatron(tmp_path / "a"), 1, documents=True, **cut))
        )
        assert batch["tokens"].tolist() == [TOKENS[:500].tolist()]
        assert batch["cu_seqlens"][:2].tolist() == [0, len(DOCUMENTS[0])]


def test_documents_need_a_sound_index_or_a_token(tmp_path):
    write_megatron(tmp_path / "text")
    os.truncate(tmp_path / "text.idx", (tmp_path / "text.idx").stat().st_size - 8)
    TOKENS.tofile(tmp_path / "raw.bin")
    cut = {"record_shape": 1, "dtype": "uint16", "device": "cpu", "documents": True}
    for name, cause in [("text.bin", r"text\.idx.*cut short"), ("raw.bin", "the token that ends")]:
        with pytest.raises(headrace.Error, match=cause):
            headrace.Dataset(tmp_path / name, 1, **cut)
    source = write_arrow(tmp_path / "text.parquet", DOCUMENTS)
    (shard,) = headrace.prepare(source, tmp_path / "out", column="input_ids").glob("s*")
    content = bytearray(shard.read_bytes())
    content[content.index(struct.pack("<qq", 0, len(DOCUMENTS[0]))) + 8] ^= 1
    shard.write_bytes(content)
    with pytest.raises(headrace.ChecksumError, match="starts"):
        list(headrace.Dataset(shard, 1, **cut | {"dtype": None}))


def prepared_rows(folder, **arguments):
    data = headrace.Dataset(folder, 100, framework="np", verify=True, **arguments)
    return numpy.concatenate([batch["input_ids"] for batch in data])


@pytest.mark.parametrize("kind", ["parquet", "stream", "file"])
def test_prepare_joins_files_and_splits_shards(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("headrace._prepare._SHARD_BYTES", 100_000)
    rows = RANDOM.integers(0, 50_000, (2400, 32), "i4")
    lists = pyarrow.array(rows.tolist(), pyarrow.list_(pyarrow.int32()))
    for number in range(3):
        name = f"data-0000{number}-of-00003.{'parquet' if kind == 'parquet' else 'arrow'}"
        write_arrow(tmp_path / "in" / name, lists[800 * number : 800 * number + 800], kind)
    for name in ("state.json", "cache-0123.arrow"):
        (tmp_path / "in" / name).write_text("{}")
    folder = headrace.prepare(tmp_path / "in", tmp_path / "out", column="input_ids")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert prepared_rows(folder).dtype == rows.dtype
    assert (prepared_rows(folder) == rows).all()
    assert (prepared_rows(folder, record_shape=16) == rows.reshape(-1, 16)).all()

    written = shards[0].stat().st_mtime_ns
    headrace.prepare(tmp_path / "in", folder, column="input_ids")
    assert shards[0].stat().st_mtime_ns == written
    shards[-1].unlink()  # as if the first call had been killed
    with pytest.raises(headrace.Error):
        prepared_rows(folder)
    assert (
        prepared_rows(headrace.prepare(tmp_path / "in", folder, column="input_ids")) == rows
    ).all()
    with pytest.raises(headrace.ArgumentError, match="remove the folder"):
        headrace.prepare(tmp_path / "in" / "data-00000-*", folder, column="input_ids")


def test_prepare_takes_numbers_and_arrays_from_a_server(tmp_path, web):
    images = RANDOM.random((9, 2, 3), "f4")
    columns = [
        (pyarrow.array([True, False]), [True, False]),
        (
            pyarrow.array(
                [[[1, 2]], [[3, 4]]], pyarrow.large_list(pyarrow.list_(pyarrow.int8(), 2))
            ),
            None,
        ),
        (pyarrow.FixedShapeTensorArray.from_numpy_ndarray(images), images.reshape(9, 6).tolist()),
    ]
    for number, (values, wanted) in enumerate(columns):
        write_arrow(web.folder / f"{number}.arrow", values, "stream")
        url, folder = f"{web.url}/{number}.arrow", tmp_path / str(number)
        headrace.prepare(url, folder, column="input_ids", engine=engine())
        assert prepared_rows(folder).tolist() == (wanted or values.to_pylist())


@pytest.mark.parametrize(
    ("values", "column", "cause"),
    [
        ([[1]], "text", "tokenize"),
        ([[1]], "ids", "has no column 'ids', only"),
        ([[1], None], "input_ids", "missing values"),
        ([[1, None]], "input_ids", "missing values"),
        ([[[1], [2, 3]]], "input_ids", "differ in length"),
        (pyarrow.array([], "int32"), "input_ids", "no values"),
        (b"PAR1 and no more", "input_ids", "cannot be read"),
        (b"a,b\n1,2\n", "input_ids", "no Parquet or Arrow"),
    ],
)
def test_prepare_names_what_it_cannot_take_and_leaves_no_shard(tmp_path, values, column, cause):
    source = tmp_path / "a.parquet"
    source.write_bytes(values) if isinstance(values, bytes) else write_arrow(source, values)
    with pytest.raises(headrace.Error, match=cause):
        headrace.prepare(source, tmp_path / "out", column=column)
    assert os.listdir(tmp_path / "out") == [".prepare.lock"]


def test_prepare_does_not_advise_removing_its_source(tmp_path):
    source = write_arrow(tmp_path / "a.parquet", [[1, 2]])
    with pytest.raises(headrace.ArgumentError, match=r"a\.parquet.*name a new or empty folder$"):
        headrace.prepare(source, tmp_path, column="input_ids")


@pytest.mark.parametrize("cut", [{}, {"record_shape": 2, "stored_dtype": "uint8"}])
def test_a_dataset_of_parquet_names_prepare(tmp_path, cut):
    with pytest.raises(headrace.FormatError, match=r"headrace\.prepare"):
        headrace.Dataset(write_arrow(tmp_path / "a.parquet", [[1, 2]]), 1, device="cpu", **cut)


@pytest.mark.parametrize(("token", "cause"), [(65536, "U16, so the token"), ("</s>", "token's id")])
def test_a_delimiter_that_cannot_occur_is_refused(tmp_path, token, cause):
    (path := tmp_path / "a.bin").write_bytes(llmc(TOKENS[:1600]))
    assert len(headrace.Dataset(path, 1, record_shape=16, documents=65535, device="cpu")) == 100
    with pytest.raises(headrace.ArgumentError, match=cause):
        headrace.Dataset(path, 1, record_shape=16, documents=token, device="cpu")


def test_rows_of_different_lengths_need_a_record_shape(tmp_path):
    source = write_arrow(tmp_path / "a.parquet", [[1, 2], [], [3]])
    folder = headrace.prepare(source, tmp_path / "out", column="input_ids")
    with pytest.raises(headrace.ArgumentError, match="give record_shape"):
        prepared_rows(folder)
    assert prepared_rows(folder, record_shape=2).tolist() == [[1, 2]]


@pytest.fixture
def train(tmp_path, device):
    """Trains a tiny Llama for two epochs, and gives the model's inputs and the trainer."""
    (tmp_path / "a.bin").write_bytes(llmc(TOKENS[:1600]))

    def make(batch_size=16, **arguments):
        arguments = {"record_shape": 16, "device": device} | arguments
        return headrace.Dataset(tmp_path / "a.bin", batch_size, **arguments)

    def run(data, resume=None, options=(), **arguments):
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=FIRST + 1, **sizes)
        model, seen = transformers.LlamaForCausalLM(config), []
        model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": device == "cpu"}
        options = {"num_train_epochs": 2, "save_steps": 9, **quiet, **dict(options)}
        settings = transformers.TrainingArguments(tmp_path / "run", **options)
        trainer = transformers.Trainer(model, settings, train_dataset=data, **arguments)
        trainer.train(resume and str(tmp_path / f"run/checkpoint-{resume}"))
        return seen, trainer

    return make, run


def test_the_trainer_takes_a_dataset_and_resumes_bit_for_bit(train):
    make, run = train
    seen, whole = run(make(shuffle=True))
    alone = make(shuffle=True)
    wanted = [batch.tolist() for batch in itertools.chain(alone, alone)]
    assert [each["input_ids"].tolist() for each in seen] == wanted
    seen, resumed = run(make(shuffle=True), 9)
    assert [each["labels"].tolist() for each in seen] == wanted[9:]
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    assert 10 < whole.evaluate(make())["eval_loss"] < 12
    with group(1, 2):
        whole.train_dataset = make()
        batches = [each["input_ids"].tolist() for each in whole.get_train_dataloader()]
    assert [*itertools.chain(*batches)] == TOKENS[800:1600].reshape(-1, 16).tolist()


def records_of(seen):
    return [tuple(record) for each in seen for record in each["input_ids"].tolist()]


def test_the_trainer_resumes_with_the_next_record_at_any_batch_size(train):
    make, run = train
    data = make(shuffle=True)
    wanted = records_of({"input_ids": batch} for _ in range(5) for batch in data)
    run(make(shuffle=True), options={"save_steps": 1, "max_steps": 7})
    for step, size, accumulation in [(3, 40, 1), (3, 5, 3), (7, 16, 1), (7, 30, 1), (3, (9, 9), 1)]:
        options = {"max_steps": 13, "save_steps": 99, "gradient_accumulation_steps": accumulation}
        seen, trainer = run(make(size, shuffle=True), step, options)
        records = records_of(seen)
        assert trainer.state.global_step == 13
        assert records == wanted[min(100, 16 * step) :][: len(records)]


def test_the_trainers_checkpoint_resumes_at_another_world_size(train):
    make, run = train
    first = records_of(run(make(8, shuffle=True, rank=0, world_size=2), None, {"max_steps": 3})[0])
    other = itertools.islice(make(8, shuffle=True, rank=1, world_size=2), 3)
    first += records_of({"input_ids": batch} for batch in other)
    rest = records_of(run(make(shuffle=True), 3, {"max_steps": 7})[0])
    assert sorted(first + rest) == sorted(map(tuple, TOKENS[:1600].reshape(-1, 16).tolist()))


def test_the_trainer_counts_steps_without_a_state_that_fits(train, tmp_path):
    make, run = train
    wanted = records_of(run(make())[0])
    restarted, _ = run(make(), 9, {"ignore_data_skip": True, "save_strategy": "no"})
    assert records_of(restarted) == wanted[100:][: len(records_of(restarted))]
    with pytest.warns(UserWarning, match="count of steps.*seed"):
        assert len(run(make(shuffle=True, seed=1), 9)[0]) == 5
    state = json.loads((path := tmp_path / "run/checkpoint-9/trainer_state.json").read_text())
    del state["stateful_callbacks"]["headrace.Dataset"]
    path.write_text(json.dumps(state))
    assert records_of(run(make(), 9)[0]) == wanted[132:]


def test_the_trainer_evaluates_the_numpy_dataset_that_it_trains_on(train):
    make, run = train
    data, options = make(framework="np", device="cpu"), {"eval_strategy": "steps", "eval_steps": 2}
    records = records_of(run(data, None, options | {"max_steps": 3}, eval_dataset=data)[0])
    every = [*map(tuple, TOKENS[:1600].reshape(-1, 16).tolist())]
    assert records[:148] == every[:32] + every + every[32:48]


def test_the_trainer_keeps_documents_apart_and_calls_a_collator(train):
    make, run = train
    inputs = run(make(documents=True))[0][0]
    begins = inputs["input_ids"] == FIRST
    begins[:, 0] = True
    assert torch.equal(inputs["position_ids"] == 0, begins)
    assert torch.equal(inputs["labels"], inputs["input_ids"].masked_fill(begins, -100))

    def collate(records):
        return dict.fromkeys(["input_ids", "labels"], torch.stack(records).long()[:, :5])

    assert run(make(), data_collator=collate)[0][0]["labels"].shape == (16, 5)


@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_packed_shard_stands_in_for_its_original(command, tmp_path, kept):
    tokens, files = torch.arange(3000).view(3, -1), []
    for number, part in enumerate(tokens):
        files.append(tmp_path / f"s{number}.safetensors")
        headrace.save({"input_ids": part}, files[-1])
        subprocess.run([command, "pack", files[-1], f"{files[-1]}.hrpack"], check=True)
    for file in files[kept:]:
        file.unlink()
    for shards in (files, *(tmp_path / glob for glob in ("", "*", "s*", "*.safetensors"))):
        data = headrace.Dataset(shards, 100, device="cpu")
        assert torch.cat([each["input_ids"] for each in data]).equal(tokens.flatten())
