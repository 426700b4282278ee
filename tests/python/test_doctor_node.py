"""The doctor's facts and verdicts for the emulated server of tests/systems/virtual_node.py.

facts/node holds captures from that server's real drivers. `make test-node` makes new ones, and
names their folder in NODE_FACTS. The kernel numbers drives in no fixed order, so these tests go by
PCI address. QEMU cannot imitate a GPU, so some tests add one.
"""

import json
import os
import pathlib
import re

import pytest

FACTS = pathlib.Path(os.environ.get("NODE_FACTS", pathlib.Path(__file__).parent / "facts/node"))
PLAIN, STRIPE0, PARTS0, DUAL0 = NODE0 = [f"0000:{bus}:00.0" for bus in range(43, 47)]
TARGET, STRIPE1, PARTS1, DUAL1 = NODE1 = [f"0000:{bus}:00.0" for bus in range(83, 87)]
GPU, SWITCH0 = "0000:47:00.0", "0000:41:00.0"
OF_THE_NODE = {"no_gpu", "no_gds_driver", "no_cufile_library"}


def captured(name):
    return json.loads((FACTS / f"{name}.json").read_text())


def of_kind(facts, kind):
    return {node["address"]: node for node in facts["nodes"] if node["kind"] == kind}


def with_gpu(facts):
    """Puts a GPU on the first switch, as its trial would have found it."""
    nodes = facts["nodes"]
    switch = nodes.index(of_kind(facts, "bridge")[SWITCH0])
    port = next(node for node in nodes if node["parent"] == switch)
    nodes.append(port | {"address": "0000:42:04.0"})
    nodes.append(
        {"kind": "gpu", "parent": len(nodes) - 1, "address": GPU, "id": "10de:2330", "numa": 0}
    )
    facts["trial"].update(gpus=1, gpu=GPU, copy_rate=40e9)
    facts["errors"] = {}
    return facts


@pytest.fixture
def judge(run, tmp_path):
    def judged(facts):
        (tmp_path / "facts.json").write_text(json.dumps(facts))
        return json.loads(run("doctor", "--from", tmp_path / "facts.json", "--json").stdout)

    return judged


def problems(verdict):
    codes = {each["code"] for each in verdict["findings"] if each["severity"] != "unknown"}
    return codes - OF_THE_NODE


def passed(verdict):
    return {each["code"] for each in verdict["passed"]}


ON_A_DRIVE = "partition disk controller"
# For each capture: the layers under its mount, their drives, and what the doctor holds against it.
STACKS = {
    "plain": ("disk controller", [PLAIN], {"emulated_drive"}),
    "without-udev": ("disk controller", [PLAIN], {"emulated_drive", "no_udev_data"}),
    "multipath": ("disk controller controller", [DUAL0, DUAL1], {"emulated_drive"}),
    "raid0": (
        "md disk controller disk controller",
        [STRIPE0, STRIPE1],
        {"emulated_drive", "iommu_translates"},
    ),
    "raid1": (
        f"md {ON_A_DRIVE} {ON_A_DRIVE}",
        [PARTS0, PARTS1],
        {"emulated_drive", "raid_level", "ext4_data_mode"},
    ),
    "mapper": (f"dm {ON_A_DRIVE}", [PARTS0], {"unsupported_mount"}),
    "btrfs": (f"{ON_A_DRIVE} {ON_A_DRIVE}", [PARTS0, PARTS1], {"unsupported_mount"}),
    "fabric-loop": ("disk controller", [], {"no_rdma"}),
    "fabric-tcp": ("disk controller server", [], {"no_rdma"}),
    "fabric-rdma": ("disk controller server", [], {"no_rdma"}),
    "nfs-tcp": ("server", [], {"unsupported_mount"}),
    "nfs-rdma": ("server", [], {"no_rdma"}),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_stack_is_followed_to_its_hardware_and_judged(judge, name):
    kinds, drives, codes = STACKS[name]
    verdict = judge(captured(name))
    layers = verdict["storage"]["layers"][1:]
    assert [layer["kind"] for layer in layers] == kinds.split()
    assert sorted(layer["address"] for layer in layers if layer["address"]) == drives
    assert (verdict["direct"], problems(verdict)) == (False, codes)
    assert "mount" not in passed(verdict)


@pytest.mark.parametrize(
    ("name", "words"),
    [("fabric-loop", "loop transport"), ("fabric-tcp", "by tcp"), ("fabric-rdma", "Soft-RoCE")],
)
def test_a_fabric_without_real_rdma_is_named(judge, name, words):
    findings = judge(captured(name))["findings"]
    assert words in next(each["message"] for each in findings if each["code"] == "no_rdma")


def test_rdma_through_a_nic_that_is_out_of_sight_is_unknown(judge):
    facts = captured("nfs-rdma")
    facts["storage"]["layers"][-1]["transport"] = "rdma"
    verdict = judge(facts)
    assert "drive" in {each["code"] for each in verdict["findings"]}
    assert (problems(verdict), "mount" in passed(verdict)) == (set(), False)


def test_the_drives_lie_on_two_numa_nodes_with_their_sensors_and_interrupts():
    facts = captured("plain")
    drives = of_kind(facts, "drive")
    assert facts["numa_nodes"] == 2
    assert [drives[address]["numa"] for address in NODE0 + NODE1] == [0] * 4 + [1] * 4
    for address, drive in drives.items():
        assert drive["iommu"] == ("DMA" if address == STRIPE1 else "identity")
        assert (drive["temperature"], drive["temperature_limit"]) == (49.85, 69.85)
        assert (drive["interrupts"], drive["interrupt_cpus"]) == (5, 4)
        assert re.fullmatch(r"nvme\d+n1", *drive["system_names"])
    assert drives[DUAL0]["system_names"] == drives[DUAL1]["system_names"]


def test_another_user_sees_all_that_root_does_but_acs():
    as_root, as_user = captured("raid0"), captured("unprivileged")
    root_port = "0000:40:00.0"
    assert of_kind(as_root, "bridge")[root_port]["acs"] == 0x1D
    for bridge in of_kind(as_root, "bridge").values():
        del bridge["acs"]
    assert (as_user["nodes"], as_user["storage"]) == (as_root["nodes"], as_root["storage"])


@pytest.mark.parametrize("name", ["raid0", "unprivileged", "nfs-tcp"])
def test_the_storage_is_measured_on_a_file_that_the_search_finds(name):
    trial = captured(name)["trial"]
    assert trial["file"].endswith("/large")
    assert trial["storage_rate"] > 0


def test_an_emulated_drives_link_rate_proves_nothing(judge):
    verdict = judge(with_gpu(captured("multipath")))  # it has no file to measure
    assert (verdict["pays"], verdict["rates"]["storage"]) == (None, None)
    assert "links" not in passed(judge(captured("plain")))


@pytest.mark.parametrize("name", ["plain", "multipath", "raid0"])
def test_the_same_stack_on_real_drives_passes(judge, name):
    facts = captured(name)
    for drive in of_kind(facts, "drive").values():
        drive["id"] = "144d:a80a"
    assert passed(judge(facts)) >= {"mount", "udev_data", "links", "temperature", "interrupts"}


def test_a_gpu_is_paired_with_the_drives_on_its_switch(judge):
    verdict = judge(with_gpu(captured("plain")))
    relations = {pair["drive"]: pair["relation"] for pair in verdict["pairs"]}
    assert relations == dict.fromkeys(NODE0, "same_switch") | dict.fromkeys(NODE1, "cross_socket")
    assert verdict["recommended"][0]["drive"] in NODE0
    assert "emulated_bridges" in {each["code"] for each in verdict["findings"]}
    assert "numa" in passed(verdict)
