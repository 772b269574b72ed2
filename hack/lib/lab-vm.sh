# shellcheck shell=bash
# The lab's QEMU process, and the way into it.

# With LAB=N, this is about one of the tests' labs, which have one CPU each and run side by side.
RUN=$CACHE/lab${LAB:-}

# Those do without the kernel's bookkeeping and hardening, of which no test makes use.
LEAN=(psi=0 audit=0 lsm=capability cgroup.memory=nokmem hardened_usercopy=off randomize_kstack_offset=off nowatchdog)

lab_is_up() { [[ -f $RUN/pid ]] && grep -qsF "$RUN/pid" "/proc/$(<"$RUN/pid")/cmdline"; }

lab_ssh() { ssh -F "$RUN/ssh_config" "$@"; }

# The script travels as one quoted word, so the login shell leaves it as it is.
lab_run() { lab_ssh -T lab "exec bash -c ${1@Q}"; }

# A /dev/kvm alone proves nothing: without the CPU flag it emulates, far slower than QEMU does.
has_nested_kvm() {
  grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -w /dev/kvm ]] && grep -qsx '[Y1]' /sys/module/kvm_*/parameters/nested
}

lab_wait() {
  local deadline=$((SECONDS + 300))
  until lab_ssh -n -o ConnectTimeout=20 lab true 2>/dev/null; do
    if ! lab_is_up || ((SECONDS > deadline)); then die "the lab did not start; see $RUN/console.log"; fi
    sleep 1
  done
  lab_run 'systemctl is-system-running --wait >/dev/null || systemctl --failed >&2' </dev/null
}

# qemu_from FOLDER ARGUMENT...: runs an unpacked QEMU with its own libraries and firmware.
qemu_from() {
  local usr=$1/usr libraries=$1/usr/lib/x86_64-linux-gnu
  shift
  QEMU_MODULE_DIR=$libraries/qemu "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
}

# lab_start SYSTEM_FOLDER QEMU_FOLDER
lab_start() {
  local port disk drives=() cpus=2 cpu=(-accel 'tcg,thread=multi' -cpu 'EPYC,+svm,+npt,check=off')
  local kernel=(root=/dev/vda rw console=ttyS0 quiet net.ifnames=0)
  [[ -z ${LAB:-} ]] || cpus=1 kernel+=(systemd.wants=lab-throughput.service "${LEAN[@]}")
  if has_nested_kvm; then
    cpu=(-accel kvm -cpu host)
  else
    # An emulated CPU does not speculate, and the defences against that are slow to emulate.
    kernel+=(mitigations=off init_on_alloc=0 cryptomgr.notests)
    # Whenever any CPU restores its FPU, QEMU's cpu_clear_ignne rewrites CPU 0's flags without a lock.
    # Those also say whether it is running a guest, so a guest on CPU 0 can hang, and the lab with it.
    if ((cpus > 1)); then cpus=3 kernel+=(systemd.cpu_affinity=1-2); fi
  fi
  step "Starting the lab (${cpu[1]%%,*})"
  rm -rf "$RUN"
  mkdir -m 700 "$RUN"
  for disk in root state; do
    qemu-img create -q -f qcow2 -F raw -b "$1/$disk.img" "$RUN/$disk.qcow2"
    drives+=(-drive "file=$RUN/$disk.qcow2,if=virtio,cache=unsafe,discard=unmap")
  done
  truncate -s 4G "$RUN/inbox"
  drives+=(-drive "file=$RUN/inbox,if=virtio,format=raw,readonly=on")
  port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
  cp "$1/key" "$RUN/key"
  cat >"$RUN/ssh_config" <<CONFIG
Host lab
  HostName 127.0.0.1
  Port $port
  User root
  IdentityFile "$RUN/key"
  IdentitiesOnly yes
  BatchMode yes
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR
  ServerAliveInterval 60
  KexAlgorithms curve25519-sha256
  Ciphers chacha20-poly1305@openssh.com
  ControlMaster auto
  ControlPath "$RUN/ssh"
  ControlPersist 10m
CONFIG
  qemu_from "$2" -M q35 "${cpu[@]}" -smp "$cpus" -m 8192 -nodefaults -display none "${drives[@]}" \
    -kernel "$1/vmlinuz" -initrd "$1/initrd" -append "${kernel[*]}" \
    -netdev "user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:$port-:22" \
    -device virtio-net-pci,netdev=net,romfile= -device virtio-rng-pci \
    -serial "file:$RUN/console.log" -pidfile "$RUN/pid" -daemonize
  lab_wait
}

# Brings the lab up until this script ends, or for good if it was up before.
lab_borrow() {
  lab_is_up || trap lab_stop EXIT
  "$REPO/hack/lab" up
}

lab_stop() {
  if lab_is_up; then
    local pid
    pid=$(<"$RUN/pid")
    kill "$pid"
    tail --pid="$pid" -s 0.1 -f /dev/null
  fi
  rm -rf "$RUN"
}

# lab_copy NAME FOLDER...: makes /opt/lab/NAME hold the folders' files, a later folder's in
# place of an earlier one's, unless it already does.
lab_copy() {
  local name=$1 folder sum
  shift
  sum=$(for folder; do (cd "$folder" && find -L . -type f -exec sha256sum {} + | sort); done | sha256sum)
  grep -qsxF "$sum" "$RUN/$name.copied" && return
  step "Copying $name into the lab"
  lab_run "rm -rf /opt/lab/$name && mkdir -p /opt/lab/$name" </dev/null
  for folder; do
    # By way of a drive, since an emulated CPU decrypts only a few megabytes a second.
    tar ch -C "$folder" . | dd of="$RUN/inbox" conv=notrunc bs=1M status=none
    lab_run "blockdev --flushbufs /dev/vdc; tar xf /dev/vdc -b 2048 --no-same-owner -C /opt/lab/$name" </dev/null
  done
  echo "$sum" >"$RUN/$name.copied"
}

# lab_give_cri FOLDER: puts crictl and critest on the lab's PATH.
lab_give_cri() {
  lab_copy cri "$1"
  lab_run 'ln -sf /opt/lab/cri/* /usr/local/bin' </dev/null
}

# Resets the machine with no shutdown, as a power cut would.
lab_reset() {
  lab_run '(sleep 1; echo b >/proc/sysrq-trigger) </dev/null &>/dev/null &' </dev/null
  local boots
  boots=$(grep -c 'lab login' "$RUN/console.log")
  lab_ssh -q -O exit lab 2>/dev/null
  timeout 300 bash -c "until ((\$(grep -c 'lab login' \"\$0\") > $boots)); do sleep 1; done" "$RUN/console.log"
  lab_wait
}

# lab_exec PROGRAM ARGUMENT...: runs a program from this machine in the lab.
lab_exec() {
  local program=$1
  shift
  lab_run 'rm -f /opt/lab/program; cat >/opt/lab/program; chmod +x /opt/lab/program' <"$program"
  lab_run "/opt/lab/program ${*@Q}" </dev/null
}
