import html.parser
import json
import os
import signal
import subprocess
import time

import pytest
import torch

import headrace

QUICK = ["--size", "32MiB", "--seconds", "0.5"]
ODD = '<script>a & "b"\x1b[2J é'

JOBS = """# two jobs
[global]
name=test
xfer_type=$TRANSFER
rw=randread
bs=4K:12K:4K
size=1.5M
runtime=0
do_verify=1
enable_nvlinks=0

[job1]
num_threads=3
directory={folder}

[{odd}]
filename = {folder}/precious
rw = write
bs = 1M
size = 4M
"""


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def folder(tmp_path):
    (tmp_path / ODD).mkdir()
    (tmp_path / ODD / "precious").write_text("keep")
    yield tmp_path / ODD
    assert [(each.name, each.read_text()) for each in (tmp_path / ODD).iterdir()] == [
        ("precious", "keep")
    ]


@pytest.fixture
def bench(run):
    return lambda *arguments: json.loads(run("bench", *arguments, "--json").stdout)


@pytest.fixture
def job_file(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("TRANSFER", "0")

    def write(change=str):
        (tmp_path / "jobs").write_bytes(change(JOBS.format(folder=folder, odd=ODD)).encode())
        return tmp_path / "jobs"

    return write


def test_a_survey_covers_the_hops_and_routes_and_draws_them(bench, folder, tmp_path, device):
    result = bench(folder, *QUICK, "--device", device, "--html", tmp_path / "page.html")
    links = {"link_to_gpu", "link_from_gpu"} if device != "cpu" else set()
    disks = (f"disk_{way}{pages}" for way in ("read", "write") for pages in ("", "_small_pages"))
    assert result["ceilings"].keys() == {*disks, "page_cache_read", *links}
    kinds = {(each["subject"], each["direction"], each["warm"]) for each in result["measurements"]}
    assert kinds >= {
        *((subject, "read", False) for subject in ("disk", "staged", "cached")),
        *((subject, "write", False) for subject in ("disk", "staged", "cached")),
        *((subject, "read", True) for subject in ("page_cache", "cached", "mapped")),
    }
    assert (("direct", "read", False) in kinds) != ("direct" in result["unavailable"])
    for each in result["measurements"]:
        is_hop = each["subject"] in ("disk", "page_cache", "link")
        assert each["routes"] == ({} if is_hop else {each["subject"]: each["bytes"]})
        assert each["bytes"] == each["operations"] * each["block"] > 0
        assert 0 < each["p50"] <= each["p95"] <= each["p99"] <= 1.02 * each["seconds"]
    assert result["jobs"]["cold_load"]["routes"].keys() <= {"staged", "direct", "cached"}
    assert result["jobs"]["warm_load"]["routes"].keys() <= {"cached", "mapped"}
    assert all(job["slowest_hop"] in result["ceilings"] for job in result["jobs"].values())
    assert result["knees"]

    page = Page(tmp_path / "page.html")
    assert page.tags.count("svg") >= 10
    assert page.tags.count("tr") > len(result["measurements"])
    assert ODD.replace("\x1b", "\\u001b") in page.text
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}


def test_the_text_names_the_bottleneck_and_predicts_a_model(run, folder, path):
    headrace.save({str(i): torch.ones(500_000) for i in range(4)}, path)
    text = run("bench", folder / "precious", *QUICK, "--model", path).stdout
    for part in ("The bottleneck of a cold load is ", "predicted for 8.00 MB", "p99", "Knees"):
        assert part in text
    assert text.replace("\n", "").isprintable()


def test_each_job_is_predicted_for_the_size_that_was_given(bench, folder):
    """BenchPrediction, in the C++ tests, checks the formula. Its fixed part is at most a fifth."""
    result = bench(folder, *QUICK, "--model", "1Ti")
    assert result["model_bytes"] == 2**40
    assert result["jobs"].keys() == {"cold_load", "warm_load", "save"}
    for job in result["jobs"].values():
        assert 0.79 < job["predicted_seconds"] * job["rate"] / 2**40 < 1.01
    packed = result["packed"]
    assert packed["ratio"] == pytest.approx(0.663, abs=0.005)
    for name in ("cold_load", "warm_load"):
        from_storage = result["jobs"][name]["rate"] / packed["ratio"]
        assert packed[name]["rate"] == pytest.approx(min(from_storage, packed["max_load_rate"]))
        assert 0.79 < packed[name]["predicted_seconds"] * packed[name]["rate"] / 2**40 < 1.01


def test_on_tmpfs_nothing_is_cold(bench):
    result = bench("/dev/shm", *QUICK, "--device", "cpu")
    assert result["unavailable"].keys() >= {"disk", "staged", "direct"}
    assert "required route" not in result["unavailable"]["staged"], "it gives the cause alone"
    assert result["jobs"].keys() == {"warm_load", "save"}
    assert all(each["warm"] or each["direction"] == "write" for each in result["measurements"])


def test_the_default_size_fits_a_small_mount(own_mounts, command, folder):
    script = 'mount -t tmpfs -o size=64m none "$1" && exec "$0" bench "$@"'
    words = [*own_mounts, "sh", "-c", script, command, folder]
    done = subprocess.run([*words, "--seconds=0.5", "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout)["scratch_bytes"] == 32 << 20


def test_tuning_writes_a_file_that_the_engine_reads_and_keeps_other_keys(
    bench, run, folder, path, tmp_path, monkeypatch
):
    config = tmp_path / "headrace-config.json"
    config.write_text('\ufeff{"io_uring": false, "threads": 999}\r\n')
    config.chmod(0o640)
    monkeypatch.chdir(tmp_path)
    tuning = bench(folder, *QUICK, "--tune")["tuning"]
    assert tuning.keys() >= {"threads", "queue_depth", "chunk_size"}
    assert json.loads(config.read_text()) == {"io_uring": False, **tuning}
    assert config.stat().st_mode & 0o777 == 0o640
    headrace.save({"a": torch.ones(100_000)}, path)
    monkeypatch.setenv("HEADRACE_CONFIG", str(config))
    report = json.loads(run("load", path, "--require", "staged", "--json").stdout)
    assert report["threads"] == tuning["threads"]
    assert "io_uring_disabled" in [reason["code"] for reason in report["fallbacks"]]


def test_tuning_leaves_a_file_alone_that_is_no_config(bench, folder, tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 4}')
    assert "hidden_size" in bench(folder, "--tune", tmp_path / "config.json")["error"]
    assert (tmp_path / "config.json").read_text() == '{"hidden_size": 4}'


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--size", "900000TB"], 1, "has room for"),
        (["--size", "1kB"], 2, "at least"),
        (["--size", "big"], 2, "--size"),
        (["--model", "absent"], 1, "absent"),
        (["--html", "/absent/page.html"], 1, "page.html"),
    ],
)
def test_what_cannot_work_fails_before_any_measuring(bench, folder, arguments, status, words):
    failure = bench(folder, *arguments, "--seconds", 3600)
    assert failure["status"] == status
    assert words in failure["error"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_scratch_file_goes_however_it_ends(command, folder, ending):
    with subprocess.Popen([command, "bench", folder, "--size=32MiB", "--seconds=3600"]) as process:
        while not any("scratch" in files for _, _, files in os.walk(folder)):
            assert process.poll() is None
        process.send_signal(ending)
        assert process.wait(60) == -ending
    deadline = time.monotonic() + 60
    while ending == signal.SIGKILL and len(os.listdir(folder)) > 1:
        assert time.monotonic() < deadline
    assert os.listdir(folder) == ["precious"]


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").replace("randread", '"randread"'),
    ],
)
def test_a_gdsio_job_file_runs_on_scratch_files(bench, job_file, tmp_path, device, saved):
    result = bench(job_file(saved), "--device", device, "--html", tmp_path / "page.html")
    first, second = result["measurements"]
    assert (first["random"], first["direction"], first["depth"]) == (True, "read", 3)
    assert first["bytes"] == first["operations"] * 8192 == pytest.approx(1.5 * 2**20, rel=0.01)
    assert (second["subject"], second["direction"], second["bytes"]) == (ODD, "write", 4 << 20)
    assert second["routes"] in ({"staged": 4 << 20}, {"direct": 4 << 20})
    assert result["ignored"] == ["do_verify"]
    assert "script" not in Page(tmp_path / "page.html").tags


def test_a_job_takes_its_route_and_runs_for_its_time(bench, job_file, monkeypatch):
    monkeypatch.setenv("TRANSFER", "4")
    jobs = bench(job_file(lambda text: text.replace("runtime=0", "runtime=1")))["measurements"]
    assert all(job["routes"].keys() == {"cached"} and job["seconds"] >= 1 for job in jobs)
    endless = job_file(lambda text: text.replace("runtime=0", "runtime=999999"))
    assert len(bench(endless, "--seconds=0.1")["measurements"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("num_threads=3", "num_treads=3", "line 13: unknown key 'num_treads'; did you mean"),
        ("num_threads=3", "num_threads=0", "line 13: num_threads is '0'"),
        ("$TRANSFER", "$ABSENT", "line 4: '$ABSENT' is not set"),
        ("rw=randread", "rw=trim", "line 5: rw is 'trim'"),
        ("bs=4K:12K:4K", "bs=4K:1K:4K", "least:most:step"),
        ("size=1.5M", "size=1K", "at least bs"),
        ("size=1.5M", "", "'job1' has no size"),
        ("size=1.5M", "size=1000T", "has room for"),
        ("num_threads=3", "rdma_url=sockfs://server", "not supported"),
        ("rw = write", "filename=/dev/null", "no device is written"),
        ("[job1]", "job1", "neither a [section] nor key=value"),
    ],
)
def test_a_bad_job_file_is_an_error_that_says_where(bench, job_file, old, new, words):
    assert words in bench(job_file(lambda text: text.replace(old, new)))["error"]
