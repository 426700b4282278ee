"""Boots Debian's kernel under QEMU, on a server with emulated NVMe drives, and runs guest.sh there.

python virtual_node.py BUILD_FOLDER WORK_FOLDER [--shell]

The guest has no network device. It sees this machine's files read-only, and writes only to its
drives and to WORK_FOLDER/out, where it leaves the doctor's captures.
"""

import argparse
import lzma
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

import suites

HERE = pathlib.Path(__file__).resolve().parent
# The NVMe loop transport is missing from Debian's Linux 6.1.
KERNELS = ("linux-image-6.12-amd64", "linux-image-amd64")
# These are unpacked for the guest, since installing them would start servers on this machine.
PACKAGES = ("mdadm", "nfs-common", "nfs-kernel-server", "udev", "libwrap0")
# The drives under each NUMA node's switch. Two ports with one name are two paths to one drive.
SWITCHES = (("plain", "stripe0", "parts0", "dual"), ("target", "stripe1", "parts1", "dual"))
DRIVE_SIZE = 4 << 30  # the images are sparse

INIT = """#!/busybox sh
/busybox mkdir /host /changes /new
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs -o mode=755 none /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work none /new
export {variables}
exec /busybox switch_root /new /bin/bash {script} {stage}
"""


def output_of(*words, **options):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def kernel_package():
    for name in KERNELS:
        depends = subprocess.run(["apt-cache", "depends", name], capture_output=True, text=True)
        if found := re.search(r"Depends: (linux-image-\S+)", depends.stdout):
            return found[1]
    sys.exit("apt knows no kernel of Debian's; on Debian, run 'apt-get update'")


def unpack_packages(root):
    """Returns the kernel's version."""
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            output_of("apt-get", "download", "-qq", kernel_package(), *PACKAGES, cwd=scratch)
            unpacked = pathlib.Path(scratch, "root")
            (unpacked / "usr/lib").mkdir(parents=True)
            (unpacked / "lib").symlink_to("usr/lib")
            for package in pathlib.Path(scratch).glob("*.deb"):
                extract = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink'
                output_of("sh", "-c", extract, package, cwd=unpacked)
            output_of("/sbin/depmod", "-b", unpacked, next(unpacked.glob("lib/modules/*")).name)
            unpacked.rename(root)
    return next(root.glob("lib/modules/*")).name


def write_initramfs(path, root, version, init):
    modprobe = ("/sbin/modprobe", "-d", root, "-S", version, "--show-depends", "--all")
    listed = output_of(*modprobe, "virtio_pci", "9pnet_virtio", "9p", "overlay")
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        (folder / "modules").mkdir()
        for number, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", listed))):
            with (lzma.open if module.endswith(".xz") else open)(module, "rb") as file:
                (folder / f"modules/{number:02}.ko").write_bytes(file.read())
        shutil.copy("/bin/busybox", folder)
        (folder / "init").write_text(init)
        (folder / "init").chmod(0o755)
        output_of("sh", "-c", 'find . | ./busybox cpio -o -H newc >"$0"', path, cwd=folder)


def hardware(images):
    """Two sockets, each with its memory, a host bridge, and a switch with four NVMe controllers."""
    yield from ("-machine", "q35", "-accel", "tcg", "-cpu", "max", "-m", "4G")
    yield from ("-smp", "4,sockets=2,cores=2", "-device", "intel-iommu")
    yield from ("-device", "nvme-subsys,id=dual,nqn=dual")
    for name in sorted({name for switch in SWITCHES for name in switch}):
        with open(images / name, "wb") as image:
            image.truncate(DRIVE_SIZE)
        yield from (
            "-drive",
            f"file={images / name},id={name}-image,if=none,format=raw,cache=unsafe",
        )
    for node, drives in enumerate(SWITCHES):
        yield from ("-object", f"memory-backend-ram,id=memory{node},size=2G")
        yield from (
            "-numa",
            f"node,nodeid={node},cpus={2 * node}-{2 * node + 1},memdev=memory{node}",
        )
        devices = [
            f"pxb-pcie,id=host{node},bus=pcie.0,bus_nr={0x40 * (node + 1)},numa_node={node}",
            f"pcie-root-port,id=root{node},bus=host{node},chassis={node + 1},slot=0",
            f"x3130-upstream,id=switch{node},bus=root{node}",
        ]
        for slot, name in enumerate(drives, 1):
            port = f"port{node}{slot}"
            backing = "subsys=dual" if name == "dual" else f"drive={name}-image"
            devices += [
                f"xio3130-downstream,id={port},bus=switch{node},chassis={node + 1},slot={slot}",
                f"nvme,id=nvme{node}{slot},bus={port},serial={name},{backing}",
            ]
        yield from (word for device in devices for word in ("-device", device))
    yield from ("-device", "nvme-ns,drive=dual-image,shared=on")


def share(tag, folder, *options):
    settings = ",".join(["local", f"id={tag}", f"path={folder}", "security_model=none", *options])
    return "-fsdev", settings, "-device", f"virtio-9p-pci,bus=pcie.0,fsdev={tag},mount_tag={tag}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    parser.add_argument("work", type=pathlib.Path)
    parser.add_argument("--shell", action="store_true", help="set the guest up, and give a shell")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    shutil.rmtree(out := work / "out", ignore_errors=True)
    out.mkdir(parents=True)
    version = unpack_packages(root := work / "root")
    variables = {
        "BUILD": arguments.build.resolve(),
        "UNPACKED": root,
        "SUITES": suites.cpp_filter(),
    }
    init = INIT.format(
        variables=shlex.join(f"{name}={value}" for name, value in variables.items()),
        script=shlex.quote(str(HERE / "guest.sh")),
        stage="shell" if arguments.shell else "all",
    )
    write_initramfs(work / "initramfs", root, version, init)
    with tempfile.TemporaryDirectory(dir=work) as images:
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none"),
            *("-serial", "stdio", "-no-reboot", *hardware(pathlib.Path(images))),
            *("-kernel", root / f"boot/vmlinuz-{version}", "-initrd", work / "initramfs"),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off intel_iommu=on iommu=pt"),
            *share("host", "/", "readonly=on", "multidevs=remap"),
            *share("out", out),
        ]
        subprocess.run(command, check=True, timeout=None if arguments.shell else 3600)
    if not arguments.shell and not (out / "passed").exists():
        sys.exit("The guest's tests failed.")


main()
