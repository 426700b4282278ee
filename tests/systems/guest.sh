#!/bin/bash
# The first process of the guest that virtual_node.py boots. It builds a stack of storage under each
# folder of /mnt, has the doctor capture each, and runs the store and commit suites on them.
# With the argument "shell", it only builds them.
if [ $$ != 1 ] || [ -z "$UNPACKED" ]; then
  echo "This script formats drives, and runs only in the guest of virtual_node.py." >&2
  exit 1
fi

export PATH=/usr/sbin:/usr/bin:$UNPACKED/usr/sbin:$UNPACKED/sbin:$UNPACKED/usr/bin:$UNPACKED/bin
export LD_LIBRARY_PATH=$UNPACKED/usr/lib/x86_64-linux-gnu HOME=/run
# An address for documentation, on an interface that leads nowhere.
ADDRESS=192.0.2.1
NOBODY="setpriv --reuid=65534 --regid=65534 --clear-groups"

start_system() {
  mount -t proc none /proc
  mount -t sysfs none /sys
  mount -t devtmpfs none /dev
  mkdir /dev/shm
  ln -s /proc/self/fd /dev/fd
  for folder in /dev/shm /run /mnt; do mount -t tmpfs none $folder; done
  mkdir -p /lib/modules /run/out
  mount --bind "$UNPACKED/lib/modules" /lib/modules
  mount -t 9p -o trans=virtio out /run/out
  # Another user may not be able to reach the build.
  cp "$BUILD/headrace" "$BUILD/tests/headrace_tests" /run
  # The IOMMU translates for the drive "stripe1", and passes the others through.
  echo DMA >/sys/bus/pci/devices/0000:84:00.0/iommu_group/type
  modprobe --all nvme nvme-loop nvme-tcp nvmet-tcp nvme-rdma nvmet-rdma rdma_rxe dummy raid0 raid1 \
    dm-mod loop ext4 xfs btrfs nfsd nfsv4 rpcrdma
  mount -t configfs none /sys/kernel/config
  ip link set lo up
  ip link add storage0 type dummy
  ip address add $ADDRESS/24 dev storage0
  ip link set storage0 up
  rdma link add rxe0 type rxe netdev storage0
}

# The drive with this serial number. The kernel numbers drives in no fixed order.
drive() {
  for _ in $(seq 100); do
    for disk in /sys/block/nvme*; do
      if [ -b "/dev/${disk##*/}" ] && grep -qs "^$1 *$" "$disk/device/serial"; then
        echo "/dev/${disk##*/}"
        return
      fi
    done
    sleep 0.2
  done
  return 1
}

# Adds partition $2, of 1 GiB, to the drive $1.
partition() {
  disk=$(drive "$1")
  addpart "$disk" "$2" $((($2 - 1) << 21)) $((1 << 21))
  echo "${disk}p$2"
}

# mount_new NAME TYPE DEVICE [OPTIONS]
mount_new() {
  "mkfs.$2" -q "$3"
  mount --mkdir -t "$2" -o "${4:-defaults}" "$3" "/mnt/$1"
}

# Exports partition $2 of the drive "target" by the transport $1, and connects to it.
connect_fabric() {
  subsystem=/sys/kernel/config/nvmet/subsystems/$1
  port=/sys/kernel/config/nvmet/ports/$2
  mkdir -p "$subsystem/namespaces/1" "$port"
  echo 1 >"$subsystem/attr_allow_any_host"
  echo "fabric-$1" >"$subsystem/attr_serial"
  partition target "$2" >"$subsystem/namespaces/1/device_path"
  echo 1 >"$subsystem/namespaces/1/enable"
  echo "$1" >"$port/addr_trtype"
  options=nqn=$1,transport=$1,keep_alive_tmo=600
  if [ "$1" != loop ]; then
    echo ipv4 >"$port/addr_adrfam"
    echo $ADDRESS >"$port/addr_traddr"
    echo "442$2" >"$port/addr_trsvcid"
    options+=,traddr=$ADDRESS,trsvcid=442$2
  fi
  ln -s "$subsystem" "$port/subsystems"
  echo "$options" >/dev/nvme-fabrics
  mount_new "fabric-$1" xfs "$(drive "fabric-$1")"
}

mount_own_nfs() {
  mkdir -p /var/lib/nfs /mnt/plain/export
  touch /var/lib/nfs/etab
  mount -t nfsd none /proc/fs/nfsd
  exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure $ADDRESS:/mnt/plain/export
  rpc.mountd --no-nfs-version 3
  rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 90 --rdma=20049
  options=vers=4.2,addr=$ADDRESS,clientaddr=$ADDRESS
  mount --mkdir -i -t nfs4 -o $options,proto=tcp $ADDRESS:/ /mnt/nfs-tcp
  mount --mkdir -i -t nfs4 -o $options,proto=rdma,port=20049,vers=4.1 $ADDRESS:/ /mnt/nfs-rdma
}

build_storage() {
  mount_new plain ext4 "$(drive plain)" data=ordered
  mount_new multipath xfs "$(drive dual)"
  mdadm --create --quiet --run /dev/md0 --level=0 -n 2 "$(drive stripe0)" "$(drive stripe1)"
  mount_new raid0 xfs /dev/md0
  mdadm --create --quiet --run /dev/md1 --level=1 -n 2 --assume-clean \
    "$(partition parts0 1)" "$(partition parts1 1)"
  mount_new raid1 ext4 /dev/md1
  dmsetup create volume --noudevsync --uuid LVM-volume \
    --table "0 $((1 << 21)) linear $(partition parts0 2) 0"
  mount_new mapper xfs /dev/dm-0
  first=$(partition parts0 3)
  second=$(partition parts1 3)
  mkfs.btrfs -q --data raid0 "$first" "$second" >/dev/null
  mount --mkdir -t btrfs -o "device=$second" "$first" /mnt/btrfs
  connect_fabric loop 1
  connect_fabric tcp 2
  connect_fabric rdma 3
  mount_own_nfs
  for name in /mnt/*; do chmod 1777 "$name"; done
}

start_udev() {
  mkdir -p /run/udev/rules.d
  cp "$UNPACKED"/lib/udev/rules.d/{60-persistent-storage,63-md-raid-arrays}.rules /run/udev/rules.d
  (exec -a systemd-udevd udevadm --daemon --resolve-names=never)
  udevadm trigger --subsystem-match=block
  udevadm settle
}

# capture NAME FOLDER [COMMAND PREFIX...]
capture() {
  "${@:3}" /run/headrace doctor "$2" --deadline 300 --capture "/dev/shm/$1.json" >"/run/out/$1.txt"
  tr -d '\n' <"/dev/shm/$1.json" | tr -s ' ' >"/run/out/$1.json"
}

set_up() {
  start_system
  build_storage
  capture without-udev /mnt/plain
  start_udev
}

capture_all() {
  for name in raid0 nfs-tcp; do head -c 64M /dev/zero >/mnt/$name/large; done
  for folder in /mnt/*; do capture "${folder##*/}" "$folder"; done
  capture unprivileged /mnt/raid0 $NOBODY
}

# suites_on NAME [COMMAND PREFIX...]
suites_on() {
  echo "== The suites on $*"
  mount --bind "/mnt/$1" /var/tmp
  "${@:2}" /run/headrace_tests --gtest_brief=1 --gtest_color=no "$SUITES" || echo "$*" >>/run/out/failed
  umount /var/tmp
}

run_suites() {
  for name in plain raid0 fabric-loop nfs-tcp; do suites_on $name; done
  suites_on nfs-tcp $NOBODY
  [ ! -e /run/out/failed ]
}

(
  set -eE
  trap 'echo "guest.sh: line $LINENO has failed"' ERR
  set_up
  [ "$1" = shell ] || { capture_all; run_suites; touch /run/out/passed; }
)
if [ "$1" = shell ]; then
  export ADDRESS NOBODY
  export -f $(compgen -A function)
  setsid --ctty --wait bash --norc --noediting
fi
busybox poweroff -f
