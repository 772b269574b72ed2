#!/usr/bin/env bash
# lab-ext4.sh on|off: runs in the lab. `on` mounts empty directories on ext4 over containerd's and Smolder's state,
# and `off` brings the earlier state back.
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
