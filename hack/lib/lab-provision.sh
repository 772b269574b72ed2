#!/usr/bin/env bash
# Runs in the lab: installs what `hack/lab up` copied to /opt/lab, and imports the images.
set -euo pipefail
cd /opt/lab

if ! sha256sum containerd/* | cmp -s - containerd.installed; then
  install -m 755 containerd/* /usr/local/bin/
  systemctl restart containerd
  sha256sum containerd/* >containerd.installed
fi
package/smolder install --kernel-root / --firecracker firecracker

for namespace in default k8s.io; do
  for image in busybox python; do
    [[ -z $(ctr -n "$namespace" images ls -q "name==localhost/$image:lab") ]] || continue
    echo "Importing localhost/$image:lab into $namespace"
    ctr -n "$namespace" images import --snapshotter overlayfs "images/$image.tar" >/dev/null &
    ctr -n "$namespace" images import --snapshotter smolder "images/$image.tar" >/dev/null
    wait $!
  done
done
ctr snapshots --snapshotter smolder ls >/dev/null
