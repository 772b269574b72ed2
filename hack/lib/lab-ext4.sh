#!/usr/bin/env bash
# lab-ext4.sh on|off: runs in the lab. `on` mounts empty directories on ext4 over containerd's and Smolder's state,
# and `off` brings the earlier state back.
set -euo pipefail
systemctl stop containerd smolder-snapshotter
if [[ $1 == off && -e /run/smolder/root.xfs ]]; then
  umount --lazy /var/lib/smolder /run/smolder/root.xfs
  rm /run/smolder/root.xfs
fi
for name in containerd smolder; do
  if [[ $1 == on ]]; then
    mkdir -p "/var/ext4/$name"
    mount --bind "/var/ext4/$name" "/var/lib/$name"
  else
    umount --lazy "/var/lib/$name"
    rm -rf --one-file-system "/var/ext4/$name"
  fi
done
systemctl start smolder-snapshotter containerd
if [[ $1 == on ]]; then
  findmnt -no FSTYPE /var/lib/smolder | grep -x ext4 >/dev/null
  for snapshotter in overlayfs smolder; do
    ctr images import --snapshotter "$snapshotter" /opt/lab/images/busybox.tar >/dev/null
  done
fi
