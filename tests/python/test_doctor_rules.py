"""The doctor's rules, on captured facts.

facts/nvme.json is composed, not captured: two GPUs and a drive share a switch, and DMA works.
Each case changes it as one fault would. facts/virtual.json is a capture of a real GPU node.
"""

import json
import pathlib

import pytest

FACTS = pathlib.Path(__file__).parent / "facts"
GPU, OTHER_GPU, DRIVE = "0000:43:00.0", "0000:44:00.0", "0000:45:00.0"
DRIVE_PORT, SWITCH = "0000:42:02.0", "0000:41:00.0"


class Facts(dict):
    def node(self, address):
        return next(node for node in self["nodes"] if node.get("address") == address)

    def mount(self, *layers, **changes):
        self["storage"]["mount"].update(changes)
        if layers:
            self["storage"]["layers"][1:] = [{"depth": 1, **layer} for layer in layers]

    def falls_back(self):
        reason = {"code": "cufile_fell_back", "message": "It fell back."}
        self["trial"].update(route="compat", refusal=reason)


@pytest.fixture
def facts():
    return Facts(json.loads((FACTS / "nvme.json").read_text()))


@pytest.fixture
def judge(run, facts, tmp_path):
    def judged(*arguments):
        (tmp_path / "facts.json").write_text(json.dumps(facts))
        done = run("doctor", "--from", tmp_path / "facts.json", "--json", *arguments)
        return json.loads(done.stdout) | {"status": done.returncode}

    return judged


def found(verdict, severity):
    return [each["code"] for each in verdict["findings"] if each["severity"] == severity]


def test_a_good_nvme_node_is_direct_and_passes_every_check(judge):
    verdict = judge("--require", "direct")
    assert (verdict["direct"], verdict["findings"], verdict["status"]) == (True, [], 0)
    assert {each["code"] for each in verdict["passed"]} >= {
        *("acs", "atime", "bar1", "cufile_config", "ext4_data_mode", "interrupts", "io_uring"),
        *("iommu", "links", "memlock", "numa", "nvidia_fs", "peer_memory", "temperature"),
        *("trial", "udev_data", "uplinks"),
    }


def test_the_real_virtual_node_is_not_direct_and_would_not_gain(run):
    verdict = json.loads(run("doctor", "--from", FACTS / "virtual.json", "--json").stdout)
    assert (verdict["direct"], verdict["pays"]) == (False, False)
    assert found(verdict, "blocker")[0] == "unsupported_mount"
    assert {"no_gds_driver", "no_udev_data", "cufile_refused_file"} < {*found(verdict, "blocker")}


NVME = {"kind": "controller", "name": "nvme0", "transport": "pcie", "address": DRIVE}
BLOCKERS = {
    "LVM": (
        lambda facts: facts.mount({"kind": "dm", "name": "dm-0"}, NVME),
        "unsupported_mount",
        "device-mapper",
    ),
    "NFS over TCP": (
        lambda facts: facts.mount(type="nfs4", options="rw,relatime,mountproto=rdma,proto=tcp"),
        "unsupported_mount",
        "proto=rdma",
    ),
    "no udev": (
        lambda facts: facts["storage"].update(has_udev_data=False),
        "no_udev_data",
        "/run/udev",
    ),
    "overlay": (lambda facts: facts.mount(type="overlay"), "unsupported_mount", "overlay"),
    "implicit data mode": (lambda facts: facts.mount(options="rw"), "ext4_data_mode", "spelled"),
    "NVMe over TCP": (lambda facts: facts.mount(NVME | {"transport": "tcp"}), "no_rdma", "RDMA"),
    "SATA": (lambda facts: facts.mount(NVME | {"transport": "scsi"}), "not_nvme", "NVMe"),
    "Weka": (lambda facts: facts.mount(type="wekafs"), "no_peer_memory", "modprobe"),
    "denied": (
        lambda facts: facts["host"].update(cufile_lists={"denylist.drivers": ["nvme"]}),
        "denylisted",
        "denylist.drivers",
    ),
    "no driver": (
        lambda facts: facts["host"]["gds"].update(has_driver=False),
        "no_gds_driver",
        "nvidia-fs",
    ),
    "P2PDMA with no list of modules": (
        lambda facts: facts["host"]["gds"].update(uses_p2pdma=True, lacks_module_list=True),
        "no_module_list",
        "/proc/modules",
    ),
    "stock NVMe driver": (
        lambda facts: facts["host"].update(nvfs_hooks={"nvme": False}),
        "driver_not_patched",
        "DOCA",
    ),
    "P2PDMA on Volta": (
        lambda facts: (
            facts["host"]["gds"].update(has_driver=False, uses_p2pdma=True),
            facts.node(GPU).update(id="10de:1db1"),
        ),
        "p2pdma_unmet",
        "Ampere",
    ),
    "P2PDMA with multipath": (
        lambda facts: (
            facts["host"]["gds"].update(has_driver=False, uses_p2pdma=True),
            facts["host"].update(cufile_flags={"block.nvme.use_pci_p2pdma": True}),
        ),
        "p2pdma_unmet",
        "nvme_core.multipath=N",
    ),
    "old library": (lambda facts: facts["trial"].update(cufile_version=1130), "old_cufile", "1.13"),
    "no known cause": (lambda facts: None, "cufile_fell_back", "It fell back."),
}


@pytest.mark.parametrize("case", BLOCKERS)
def test_the_first_blocker_is_the_cause_and_not_the_symptom(judge, facts, case):
    change, code, words = BLOCKERS[case]
    facts.falls_back()
    change(facts)
    verdict = judge("--require", "direct")
    assert (verdict["direct"], verdict["status"]) == (False, 3)
    assert verdict["findings"][0]["code"] == code
    assert words in verdict["summary"]


RAID0 = {"kind": "md", "name": "md0", "detail": "raid0"}
FABRIC = NVME | {"transport": "rdma"}


@pytest.mark.parametrize(
    ("layers", "file_system", "switch", "host", "unmet"),
    [
        ([NVME], "ext4", "block.nvme", {}, None),
        ([RAID0, NVME], "ext4", "block.raid", {"kernel": "7.1.0-3-generic"}, None),
        ([RAID0, NVME], "ext4", "block.raid", {"architecture": "aarch64"}, None),
        ([RAID0, NVME], "ext4", "block.raid", {"kernel": "7.0.9"}, "Linux 7.1"),
        ([RAID0, NVME], "ext4", "block.nvme", {"kernel": "7.1.0"}, "block.raid.use_pci_p2pdma"),
        ([RAID0 | {"detail": "raid5"}, NVME], "xfs", "block.raid", {"kernel": "7.2"}, "RAID 0"),
        ([FABRIC], "xfs", "block.nvmeof", {"nvme_multipath": True}, None),
        ([FABRIC], "xfs", "block.nvme", {}, "block.nvmeof.use_pci_p2pdma"),
        ([], "virtiofs", "fs.virtiofs", {"nvme_multipath": True}, None),
        ([], "virtiofs", "block.nvme", {}, "fs.virtiofs.use_pci_p2pdma"),
        ([], "lustre", "block.nvme", {}, "does not serve lustre"),
    ],
)
def test_each_kind_of_storage_has_its_own_needs_for_p2pdma(
    judge, facts, layers, file_system, switch, host, unmet
):
    facts["trial"].update(route="", file="")
    facts["storage"]["layers"][1:] = []
    facts.mount(*layers, type=file_system)
    facts["host"]["gds"].update(has_driver=False, uses_p2pdma=True)
    facts["host"].update(nvme_multipath=False, cufile_flags={f"{switch}.use_pci_p2pdma": True})
    facts["host"].update(host)
    verdict = judge()
    blockers = [each["message"] for each in verdict["findings"] if each["severity"] == "blocker"]
    assert len(blockers) == (1 if unmet else 0), blockers
    assert all(unmet in message for message in blockers)


@pytest.mark.parametrize("file_system", ["wekafs", "gpfs"])
def test_dmabuf_needs_no_peer_memory_module(judge, facts, file_system):
    facts["trial"].update(route="", file="")
    facts.mount(type=file_system)
    facts["host"]["gds"]["uses_p2pdma"] = True
    assert found(judge(), "blocker") == ["no_peer_memory"]
    facts["host"]["uses_dmabuf"] = True
    verdict = judge()
    assert found(verdict, "blocker") == []
    assert "p2pdma_unmet" not in found(verdict, "warning")


WARNINGS = {
    "ACS on": (DRIVE_PORT, {"acs": 0x1D}, "acs_on"),
    "narrow link": (DRIVE, {"width": 2}, "link_downtrained"),
    "slow link": (DRIVE, {"speed": 8}, "link_downtrained"),
    "slow GPU under load": (GPU, {"speed": 8}, "link_downtrained"),
    "small slot": (DRIVE, {"max_speed": 32}, "slot_too_small"),
    "small uplink": (SWITCH, {"width": 16, "max_width": 16, "speed": 16, "max_speed": 16}, None),
    "IOMMU": (GPU, {"iommu": "DMA-FQ"}, "iommu_translates"),
    "BAR1": (GPU, {"largest_bar": 256 << 20}, "small_bar1"),
    "hot": (DRIVE, {"temperature": 73}, "drive_hot"),
    "one CPU": (DRIVE, {"interrupt_cpus": 1}, "interrupts_crowded"),
    "far CPUs": (DRIVE, {"has_local_interrupts": False}, "interrupts_remote"),
    "far drive": (DRIVE, {"numa": 1}, "numa_remote"),
}


@pytest.mark.parametrize("case", WARNINGS)
def test_what_only_slows_dma_is_a_warning_that_names_its_place(judge, facts, case):
    address, changes, code = WARNINGS[case]
    facts.node(address).update(changes)
    verdict = judge()
    assert verdict["direct"] is True
    assert found(verdict, "warning") == [code or "uplink_oversubscribed"]
    assert verdict["findings"][0]["fix"]
    assert case in ("IOMMU", "far drive") or address in verdict["findings"][0]["message"]


def test_limits_of_the_process_and_of_the_mount_are_warnings(judge, facts):
    facts["host"].update(memlock=65536, uring_error=1)
    facts.mount({"kind": "md", "name": "md0", "detail": "raid5"}, NVME, options="rw,data=ordered")
    assert found(judge(), "warning") == ["raid_level", "atime", "io_uring_refused", "memlock_low"]


@pytest.mark.parametrize(
    ("address", "key", "check"),
    [
        (DRIVE_PORT, "acs", "acs"),
        (DRIVE, "speed", "links"),
        (GPU, "iommu", "iommu"),
        (GPU, "largest_bar", "bar1"),
        (DRIVE, "numa", "numa"),
        (DRIVE, "temperature", "temperature"),
        (DRIVE, "interrupts", "interrupts"),
    ],
)
def test_what_could_not_be_read_is_unknown_and_never_fine(judge, facts, address, key, check):
    del facts.node(address)[key]
    verdict = judge()
    assert found(verdict, "unknown") == [check]
    assert check not in [each["code"] for each in verdict["passed"]]


def test_with_no_facts_nothing_passes(judge, facts):
    facts.clear()
    facts["headrace_facts"] = 1
    verdict = judge()
    assert (verdict["direct"], verdict["pays"], verdict["passed"]) == (None, None, [])


def test_an_idle_gpu_is_not_called_downtrained(judge, facts):
    facts.node(OTHER_GPU)["speed"] = 2.5
    assert [(each["code"], each["severity"]) for each in judge()["findings"]] == [
        ("links", "unknown")
    ]


def test_only_a_proven_read_is_direct(judge, facts):
    facts["trial"].update(route="", file="")
    verdict = judge("--require", "direct")
    assert (verdict["direct"], verdict["status"]) == (None, 3)
    assert "1 MiB" in verdict["summary"]
    facts["trial"].update(route="unconfirmed", refusal={"code": "no_proof", "message": "Mixed."})
    assert judge()["direct"] is None
    assert "Mixed." in judge()["summary"]


def test_a_proven_read_outweighs_a_rule_of_thumb(judge, facts):
    facts.mount(options="rw,relatime")
    verdict = judge()
    assert (verdict["direct"], found(verdict, "warning")) == (True, ["ext4_data_mode"])


@pytest.mark.parametrize(
    ("storage", "copies", "arguments", "pays"),
    [
        (3e9, 25e9, [], False),
        (None, 25e9, [], False),  # the drive's link is slower than the host path
        (6.5e9, 2e9, [], True),
        (None, 2e9, [], None),
        (6.5e9, 2e9, ["--consumer-rate", "3GB/s"], False),
    ],
)
def test_dma_pays_only_where_the_host_path_is_the_slowest(
    judge, facts, storage, copies, arguments, pays
):
    facts["trial"].update(storage_rate=storage, copy_rate=copies)
    assert judge(*arguments)["pays"] is pays


def test_gpus_that_share_an_uplink_gain_only_if_storage_outruns_all_of_it(judge, facts):
    facts.node(SWITCH).update(width=2, max_width=2)
    facts["trial"]["storage_rate"] = 6e9
    assert judge()["pays"] is False
    # The read was held back by the uplink, so the drive's own rate is not known.
    facts.node(SWITCH).update(width=1, max_width=1)
    facts["trial"]["storage_rate"] = 3.3e9
    assert judge()["pays"] is None
    facts.node(DRIVE_PORT)["parent"] = 2
    assert judge()["pays"] is False


def test_lustres_management_server_does_not_tell_how_its_data_goes(judge, facts):
    facts["trial"].update(route="", file="")
    facts["host"]["nvfs_hooks"]["lustre"] = True
    facts.mount({"kind": "server", "name": "192.0.2.1", "transport": "tcp"}, type="lustre")
    assert judge()["direct"] is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda facts: facts.pop("headrace_facts"), "--capture"),
        (lambda facts: facts.update(headrace_facts=2), "upgrade"),
        (lambda facts: facts["nodes"][1].update(parent=5), "not a tree"),
        (lambda facts: facts["trial"].update(bytes="many"), "'bytes'"),
        (lambda facts: facts["storage"]["layers"][0].update(depth=-1), "depth"),
    ],
)
def test_a_bad_capture_is_an_error_that_says_why(judge, facts, change, words):
    change(facts)
    failure = judge()
    assert failure["status"] == 1
    assert words in failure["error"]
