#!/usr/bin/env bash
# Runs in the lab: installs what `hack/lab up` copied to /opt/lab, and unpacks the images.
set -euo pipefail
cd /opt/lab

if ! sha256sum containerd/* | cmp -s - containerd.installed; then
  install -m 755 containerd/* /usr/local/bin/
  systemctl restart containerd
  sha256sum containerd/* >containerd.installed
fi
package/smolder install --kernel-root / --firecracker firecracker

# The tests look for leaked FUSE connections here.
modprobe fuse
mountpoint -q /sys/fs/fuse/connections || mount -t fusectl fusectl /sys/fs/fuse/connections

# The lab's system comes with the images in containerd's store, but unpacked only for overlayfs.
if [[ ! -e images.unpacked ]]; then
  echo "Unpacking the images"
  for namespace in ${NAMESPACES:?}; do
    ctr -n "$namespace" images ls | awk 'NR > 1 {print $3}' |
      xargs -P2 -n1 ctr -n "$namespace" snapshots unpack --snapshotter smolder >/dev/null
  done
  touch images.unpacked
fi

# This fails unless containerd can reach the snapshotter.
ctr snapshots --snapshotter smolder ls >/dev/null
