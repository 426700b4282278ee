"""The doctor on this node, and on exported topologies."""

import csv
import json
import os
import pathlib
import re
import signal
import subprocess
import tempfile
import time

import pytest
import torch
from native import ROOT, build_library

import headrace

TOPOLOGIES = ROOT.parent / "shared/topologies"
MACHINES = ["aws-g5.48xlarge", "aws-p4d.24xlarge", "aws-p5.48xlarge", "llnl-lassen"]

ONE_PACKAGE = """<?xml version="1.0" encoding="UTF-8"?>
<!-- a comment -->
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
 <object type="Machine" os_index="0" {sets} allowed_cpuset="0x1" allowed_nodeset="0x1">
  <object type="Package" os_index="0" {sets}>
   <object type="NUMANode" os_index="0" {sets}/>
   <object type="PU" os_index="0" {sets}/>
  </object>
  <!-- another, <object> -->
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[01-01]">
   <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"/>
   <object type="PCIDev" pci_busid="0000:01:01.0" pci_type="0300 [1a03:2000] [1a03:2000] 41"/>
  </object>
  <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[02-02]">
   <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0108 [144d:a822] [144d:a822] 01"/>
  </object>
 </object>
</topology>
""".format(sets='cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"')


@pytest.fixture
def doctor(run):
    return lambda *arguments: json.loads(run("doctor", *arguments, "--json").stdout)


@pytest.fixture
def topology():
    if not TOPOLOGIES.is_dir():
        pytest.skip("needs the folder of real topologies")
    return lambda machine: TOPOLOGIES / f"{machine}.xml"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(2 << 20))
    return tmp_path / "data"


def codes(verdict):
    return {finding["code"]: finding["severity"] for finding in verdict["findings"]}


@pytest.mark.parametrize("libxml", ["0", "1"])
@pytest.mark.parametrize("machine", MACHINES)
def test_every_pair_of_a_real_server_is_placed(doctor, topology, monkeypatch, machine, libxml):
    monkeypatch.setenv("HWLOC_LIBXML", libxml)
    with open(TOPOLOGIES / "expected.tsv") as table:
        wanted = [
            row for row in csv.DictReader(table, delimiter="\t") if row.pop("node") == machine
        ]
    verdict = doctor("--topology", topology(machine))
    assert sorted(verdict["pairs"], key=str) == sorted(wanted, key=str) != []
    assert verdict["direct"] is None
    assert ("flattened_topology" in codes(verdict)) == (machine in MACHINES[:2])


@pytest.mark.parametrize(
    ("machine", "relation", "drives"),
    [("aws-p5.48xlarge", "same_switch", 8), ("aws-p4d.24xlarge", "same_root", 8)],
)
def test_each_gpu_gets_a_near_drive_of_its_own(doctor, topology, machine, relation, drives):
    chosen = doctor("--topology", topology(machine))["recommended"]
    assert {pair["relation"] for pair in chosen} == {relation}
    assert len({pair["drive"] for pair in chosen}) == drives


def test_a_network_disk_is_not_recommended_over_local_ones(doctor, topology):
    chosen = doctor("--topology", topology("aws-g5.48xlarge"))["recommended"]
    assert len(chosen) == 8
    assert "0000:00:04.0" not in {pair["drive"] for pair in chosen}


@pytest.mark.parametrize("machine", MACHINES[:3])
def test_links_that_are_hidden_or_made_up_decide_nothing(doctor, topology, machine):
    verdict = doctor("--topology", topology(machine))
    assert (verdict["pays"], verdict["rates"]["host_path"]) == (None, None)


def test_the_tree_and_the_table_are_drawn(run, topology):
    lines = run("doctor", "--topology", topology("aws-p5.48xlarge")).stdout.splitlines()
    for part in ("- GPU 0000:53:00.0", "- drive 0000:54:00.0", "- NIC 0000:4f:00.0"):
        assert sum(part in line for line in lines) == 1
    assert sum("*same_switch" in line for line in lines) == 8


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_devices_of_a_machine_with_one_package_share_a_socket(doctor, tmp_path, saved):
    (tmp_path / "one.xml").write_bytes(saved(ONE_PACKAGE).encode())
    assert doctor("--topology", tmp_path / "one.xml")["pairs"] == [
        {"gpu": "0000:01:00.0", "drive": "0000:02:00.0", "relation": "same_socket"}
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{}",
        ONE_PACKAGE[:400].encode(),
        ONE_PACKAGE.encode("utf-16"),
        ONE_PACKAGE.replace(' complete_cpuset="0x1"', "").encode(),
    ],
    ids=range(5),
)
def test_a_bad_topology_is_an_error_that_names_it(doctor, tmp_path, content):
    (tmp_path / "bad.xml").write_bytes(content)
    failure = doctor("--topology", tmp_path / "bad.xml")
    assert failure["status"] == 1
    assert "bad.xml: " in failure["error"]


def test_the_verdict_comes_first_and_sets_the_status_only_on_request(run, doctor, data):
    verdict = doctor(data)
    if not torch.cuda.is_available():
        assert (verdict["direct"], verdict["pays"]) == (False, False)
        assert verdict["findings"][0]["code"] == "no_gpu"
    assert all(
        each.keys() == {"code", "severity", "message", "fix"} for each in verdict["findings"]
    )
    assert os.path.ismount(verdict["storage"]["mount"])
    plain = run("doctor", data)
    assert plain.returncode == 0
    assert plain.stdout.startswith(verdict["summary"].split("Would")[0])
    required = run("doctor", data, "--require", "direct", "--json")
    assert required.returncode == (0 if verdict["direct"] else 3)
    assert json.loads(required.stdout)["direct"] == verdict["direct"]


@pytest.mark.gpu
def test_the_verdict_agrees_with_a_real_transfer(doctor, tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(80 << 20))
    verdict = doctor(tmp_path)
    with headrace.open(tmp_path / "data") as file:
        buffer = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
        try:
            is_direct = file.read(buffer, 0, require="direct").result().routes == {
                "direct": 4 << 20
            }
        except headrace.RouteError:
            is_direct = False
    assert verdict["direct"] == is_direct
    assert verdict["rates"]["storage_measured"]
    assert verdict["rates"]["host_path"] > 0
    assert verdict["pays"] is not None


def test_the_doctor_changes_nothing_and_needs_no_root(command, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADRACE_TRACE", "trace.json")
    before = data.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns
    assert subprocess.check_output([command, "doctor"]).startswith(b"Direct path: ")
    assert (data.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns) == before
    if os.geteuid() == 0:
        with open(headrace._command.PROGRAM, "rb") as program:
            unprivileged = [f"/proc/self/fd/{program.fileno()}", "doctor", "/var/tmp", "--json"]
            text = subprocess.check_output(unprivileged, user=65534, pass_fds=[program.fileno()])
        assert json.loads(text)["storage"]["layers"]


def test_links_to_files_are_followed_and_named_if_they_leave_the_mount(doctor, tmp_path):
    (tmp_path / "blob").write_bytes(os.urandom(65 << 20))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model").symlink_to(tmp_path / "blob")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as far:
        far.truncate(1 << 20)
        (tmp_path / "snapshot/far").symlink_to(far.name)
        verdict = doctor(tmp_path / "snapshot", "--capture", tmp_path / "facts")
    assert json.loads((tmp_path / "facts").read_text())["trial"]["file"].endswith("snapshot/model")
    assert codes(verdict)["links_leave_mount"] == "warning"


def test_a_capture_destroys_nothing(command, doctor, data, tmp_path):
    content = data.read_bytes()
    assert "is not a capture" in doctor("--capture", data)["error"]
    assert data.read_bytes() == content
    (tmp_path / "log").write_text("earlier\n")
    with open(tmp_path / "log", "a") as log:
        subprocess.run([command, "doctor", data, "--capture=/dev/stdout"], stdout=log, check=True)
    assert re.match(r"earlier\n\{.*\}\nDirect path", (tmp_path / "log").read_text(), re.DOTALL)


def test_the_gpu_that_is_tried_can_be_chosen(run, doctor, data):
    for device, cause in [("cpu", "--device must be a GPU"), ("cuda:x", "unknown device 'cuda:x'")]:
        done = run("doctor", data, "--device", device)
        assert (done.returncode, cause in done.stderr) == (2, True)
    (absent,) = (
        each for each in doctor(data, "--device=cuda:99")["findings"] if each["code"] == "no_gpu"
    )
    assert ("cuda:99" in absent["message"]) == torch.cuda.is_available()


def test_a_capture_is_judged_as_the_node_was(run, doctor, tmp_path):
    odd = tmp_path / os.fsdecode(b'a "b"\n\x1b[2J\xff')
    odd.mkdir()
    capture = tmp_path / "facts.json"
    assert doctor(odd, "--capture", capture) == doctor("--from", capture)
    for source in ([odd], ["--from", capture]):
        text = run("doctor", *source).stdout
        assert 'a "b"\\u000a\\u001b[2J' in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("fault", "code", "severity"),
    [("hang", "cufile_hung", "unknown"), ("crash", "cufile_crashed", "blocker")],
)
@pytest.mark.parametrize("call", ["load", pytest.param("open", marks=pytest.mark.gpu)])
def test_a_bad_libcufile_is_a_finding(
    doctor, fake_cufile, data, monkeypatch, fault, code, severity, call
):
    monkeypatch.setenv("HEADRACE_CUFILE_LIBRARY", str(fake_cufile))
    monkeypatch.setenv("FAKE_CUFILE_FAULT", f"{fault} in {call}")
    verdict = doctor(data, "--deadline", 10 if torch.cuda.is_available() else 6)
    assert codes(verdict)[code] == severity
    assert verdict["storage"]["layers"], "what came before is kept"
    assert not probes_of(data)


@pytest.fixture
def captured(run, data, tmp_path):
    def capture():
        run("doctor", data, "--capture", tmp_path / "facts.json")
        return json.loads((tmp_path / "facts.json").read_text())

    return capture


def test_a_newer_libcufile_is_taken_over_an_old_one_that_is_loaded(
    captured, doctor, data, fake_cufile, tmp_path, monkeypatch
):
    old = build_library("old_cufile.cpp", tmp_path / "libcufile.so.0", "-Wl,-soname,libcufile.so.0")
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {old}")  # as PyTorch does
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_cufile.parent), prepend=os.pathsep)
    assert captured()["trial"]["cufile_version"] >= 1150
    monkeypatch.setenv("HEADRACE_CUFILE_LIBRARY", str(old))
    (finding,) = (each for each in doctor(data)["findings"] if each["code"] == "old_cufile")
    assert "HEADRACE_CUFILE_LIBRARY" in finding["fix"]


def test_the_switches_of_p2pdma_and_dmabuf_are_captured(captured, tmp_path, monkeypatch):
    on = {"use_pci_p2pdma": True}
    config = {"block": {"raid": on, "nvmeof": on}, "fs": {"virtiofs": on}}
    (tmp_path / "cufile.json").write_text(
        json.dumps(config | {"properties": {"rdma_peer_type": "dmabuf"}})
    )
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "cufile.json"))
    host = captured()["host"]
    sections = ("block.raid", "block.nvmeof", "fs.virtiofs")
    assert host["cufile_flags"] == {f"{section}.use_pci_p2pdma": True for section in sections}
    assert host["uses_dmabuf"]


def probes_of(path):
    def arguments(process):
        try:
            return process.read_bytes()
        except OSError:
            return b""

    wanted = b"doctor-probe\x000\x00" + os.fsencode(path)
    return [each for each in pathlib.Path("/proc").glob("*/cmdline") if wanted in arguments(each)]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_probe_ends_with_the_doctor(command, fake_cufile, data, monkeypatch, ending):
    monkeypatch.setenv("HEADRACE_CUFILE_LIBRARY", str(fake_cufile))
    monkeypatch.setenv("FAKE_CUFILE_FAULT", "hang in load")
    with subprocess.Popen([command, "doctor", data, "--deadline=600"]) as process:
        while not probes_of(data):
            assert process.poll() is None
        time.sleep(0.5)
        process.send_signal(ending)
        assert process.wait(60) == -ending
    deadline = time.monotonic() + 60
    while probes_of(data):
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("variable", "value", "code"),
    [
        ("HEADRACE_THREADS", "many", "bad_options"),
        ("HEADRACE_DIRECT", "false", "direct_disabled"),
        ("HEADRACE_CUFILE_LIBRARY", "/absent", "no_cufile_library"),
        ("CUFILE_FORCE_COMPAT_MODE", "true", "compat_forced"),
        ("CUFILE_ENV_PATH_JSON", "/", "bad_cufile_config"),
    ],
)
def test_bad_settings_are_blockers_and_not_failures(
    doctor, data, monkeypatch, variable, value, code
):
    monkeypatch.setenv(variable, value)
    assert codes(doctor(data))[code] == "blocker"


def test_python_gives_the_commands_verdict(doctor, data):
    verdict = headrace.doctor(data)
    wanted = doctor(data)
    assert verdict.to_dict().keys() == wanted.keys()
    assert (verdict.direct, verdict.pairs) == (wanted["direct"], wanted["pairs"])
    assert codes(verdict.to_dict()) == codes(wanted)
    assert str(verdict).startswith("Direct path: ")
    with pytest.raises(FileNotFoundError, match="absent"):
        headrace.doctor(data.with_name("absent"))
