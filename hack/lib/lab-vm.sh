# shellcheck shell=bash
# Starts and stops the lab's QEMU process, and runs commands in the lab. Source env.sh first.

# This directory holds a running lab's disks, key and console log. LAB=N selects one of the numbered labs, which
# the tests use. Those have one CPU each and run side by side.
LAB_DIR=$CACHE/lab${LAB:-}

# The numbered labs boot without the kernel's accounting and hardening, which cost time and which no test uses.
FAST_KERNEL_ARGS=(
  psi=0 audit=0 lsm=capability cgroup.memory=nokmem hardened_usercopy=off randomize_kstack_offset=off nowatchdog
)

lab_is_up() { [[ -f $LAB_DIR/pid ]] && grep -qsF "$LAB_DIR/pid" "/proc/$(<"$LAB_DIR/pid")/cmdline"; }

lab_ssh() { ssh -F "$LAB_DIR/ssh_config" "$@"; }

# lab_run SCRIPT: runs a script with bash as root. The script is quoted so that the login shell does not expand it.
lab_run() { lab_ssh -T lab "exec bash -c ${1@Q}"; }

free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

# lab_forward PORT: prints a port on this machine's loopback that leads to PORT on the lab's, while the lab is in use.
lab_forward() {
  local port
  port=$(free_port)
  lab_ssh -O forward -L "127.0.0.1:$port:127.0.0.1:$1" lab
  echo "$port"
}

# Tests whether this machine can accelerate the lab. Without the CPU flag, a /dev/kvm emulates far slower than QEMU.
has_nested_kvm() {
  grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -w /dev/kvm ]] && grep -qsx '[Y1]' /sys/module/kvm_*/parameters/nested
}

# Waits until the lab has booted.
lab_wait() {
  local deadline=$((SECONDS + 300))
  until lab_ssh -n -o ConnectTimeout=20 lab true 2>/dev/null; do
    if ! lab_is_up || ((SECONDS > deadline)); then die "the lab did not start; see $LAB_DIR/console.log"; fi
    sleep 1
  done
  lab_run 'systemctl is-system-running --wait >/dev/null || systemctl --failed >&2' </dev/null
}

# run_qemu DIR ARGUMENT...: runs the QEMU that is unpacked in DIR, with its own libraries and firmware.
run_qemu() {
  local usr=$1/usr libraries=$1/usr/lib/x86_64-linux-gnu
  shift
  QEMU_MODULE_DIR=$libraries/qemu "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
}

# lab_start SYSTEM_DIR QEMU_DIR: boots the lab on copy-on-write overlays of the system's disks.
lab_start() {
  local port disk disks=() cpus=2 cpu=(-accel 'tcg,thread=multi' -cpu 'EPYC,+svm,+npt,check=off')
  local kernel=(root=/dev/vda rw console=ttyS0 quiet net.ifnames=0)
  [[ -z ${LAB:-} ]] || cpus=1 kernel+=(systemd.wants=lab-throughput.service "${FAST_KERNEL_ARGS[@]}")
  if has_nested_kvm; then
    cpu=(-accel kvm -cpu host)
  else
    # An emulated CPU does not speculate, and the defences against speculation are slow to emulate.
    kernel+=(mitigations=off init_on_alloc=0 cryptomgr.notests)
    # Whenever any CPU restores its FPU, QEMU's cpu_clear_ignne rewrites CPU 0's flags without a lock.
    # The flags also record whether CPU 0 is running a guest, so a guest on CPU 0 can hang, and the lab with it.
    # A lab with several CPUs therefore gets one more, and runs no program on CPU 0.
    if ((cpus > 1)); then cpus=3 kernel+=(systemd.cpu_affinity=1-2); fi
  fi
  step "Starting the lab (${cpu[1]%%,*})"
  rm -rf "$LAB_DIR"
  mkdir -m 700 "$LAB_DIR"
  for disk in root state; do
    qemu-img create -q -f qcow2 -F raw -b "$1/$disk.img" "$LAB_DIR/$disk.qcow2"
    disks+=(-drive "file=$LAB_DIR/$disk.qcow2,if=virtio,cache=unsafe,discard=unmap")
  done
  truncate -s 4G "$LAB_DIR/inbox"
  disks+=(-drive "file=$LAB_DIR/inbox,if=virtio,format=raw,readonly=on")
  port=$(free_port)
  cp "$1/key" "$LAB_DIR/key"
  cat >"$LAB_DIR/ssh_config" <<CONFIG
Host lab
  HostName 127.0.0.1
  Port $port
  User root
  IdentityFile "$LAB_DIR/key"
  IdentitiesOnly yes
  BatchMode yes
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR
  ServerAliveInterval 60
  KexAlgorithms curve25519-sha256
  Ciphers chacha20-poly1305@openssh.com
  ControlMaster auto
  ControlPath "$LAB_DIR/ssh"
  ControlPersist 10m
CONFIG
  run_qemu "$2" -M q35 "${cpu[@]}" -smp "$cpus" -m 8192 -nodefaults -display none "${disks[@]}" \
    -kernel "$1/vmlinuz" -initrd "$1/initrd" -append "${kernel[*]}" \
    -netdev "user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:$port-:22" \
    -device virtio-net-pci,netdev=net,romfile= -device virtio-rng-pci \
    -serial "file:$LAB_DIR/console.log" -pidfile "$LAB_DIR/pid" -daemonize
  lab_wait
}

# Brings the lab up. If the lab was down, it is stopped again when this script ends.
lab_borrow() {
  lab_is_up || at_exit lab_stop
  "$REPO/hack/lab" up
}

# Stops the lab and discards its disk changes.
lab_stop() {
  if lab_is_up; then
    local pid
    pid=$(<"$LAB_DIR/pid")
    kill "$pid"
    tail --pid="$pid" -s 0.1 -f /dev/null
  fi
  rm -rf "$LAB_DIR"
}

# lab_copy NAME DIR...: copies the directories' files to /opt/lab/NAME, unless the same files are there already.
# A file of a later directory replaces the file of that name from an earlier directory.
lab_copy() {
  local name=$1 dir sum
  shift
  sum=$(for dir; do (cd "$dir" && find -L . -type f -exec sha256sum {} + | sort); done | sha256sum)
  grep -qsxF "$sum" "$LAB_DIR/$name.copied" && return
  step "Copying $name into the lab"
  lab_run "rm -rf /opt/lab/$name && mkdir -p /opt/lab/$name" </dev/null
  for dir; do
    # The files travel on a disk and not over SSH, since an emulated CPU decrypts only a few megabytes a second.
    tar ch -C "$dir" . | dd of="$LAB_DIR/inbox" conv=notrunc bs=1M status=none
    lab_run "blockdev --flushbufs /dev/vdc; tar xf /dev/vdc -b 2048 --no-same-owner -C /opt/lab/$name" </dev/null
  done
  echo "$sum" >"$LAB_DIR/$name.copied"
}

# lab_install_cri_tools DIR: puts crictl and critest on the lab's PATH.
lab_install_cri_tools() {
  lab_copy cri "$1"
  lab_run 'ln -sf /opt/lab/cri/* /usr/local/bin' </dev/null
}

# Stops udev and networkd in a numbered lab. After the boot they only spend the lab's CPU on each tap, veth and mount.
lab_stop_boot_services() {
  lab_run "if systemctl -q is-active lab-throughput; then systemctl stop systemd-{udevd,networkd}{,'*'.socket}; fi" </dev/null
}

# lab_reboot_with COMMAND: runs a command that reboots the lab's machine, and waits until the machine has booted again.
lab_reboot_with() {
  lab_run "(sleep 1; $1) </dev/null &>/dev/null &" </dev/null
  local boots
  boots=$(grep -c 'lab login' "$LAB_DIR/console.log")
  lab_ssh -q -O exit lab 2>/dev/null
  timeout 300 bash -c "until ((\$(grep -c 'lab login' \"\$0\") > $boots)); do sleep 1; done" "$LAB_DIR/console.log"
  lab_wait
}

# lab_exec PROGRAM ARGUMENT...: copies a program from this machine into the lab, and runs it there.
lab_exec() {
  local program=$1
  shift
  lab_run 'rm -f /opt/lab/program; cat >/opt/lab/program; chmod +x /opt/lab/program' <"$program"
  lab_run "/opt/lab/program ${*@Q}" </dev/null
}
