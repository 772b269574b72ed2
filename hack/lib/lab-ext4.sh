#!/usr/bin/env bash
# Runs in the lab. `on` covers containerd's and Smolder's state with empty folders on ext4, and `off` uncovers it.
set -euo pipefail
systemctl stop containerd smolder-snapshotter
for name in containerd smolder; do
  if [[ $1 == on ]]; then
    mkdir -p "/var/ext4/$name"
    mount --bind "/var/ext4/$name" "/var/lib/$name"
  else
    umount "/var/lib/$name"
    rm -rf --one-file-system "/var/ext4/$name"
  fi
done
systemctl start smolder-snapshotter containerd
if [[ $1 == on ]]; then
  [[ $(findmnt -no FSTYPE /var/lib/smolder | tail -1) == ext4 ]]
  for snapshotter in overlayfs smolder; do
    ctr images import --snapshotter "$snapshotter" /opt/lab/images/busybox.tar >/dev/null
  done
fi
