#!/usr/bin/env bash
# lab-import.sh STORE TOOLS IMAGES: imports the lab's images into the lab's containerd store. A private containerd on
# this machine does that in seconds, where the lab's own would take minutes under emulation.
set -euo pipefail
store=$1 images=$3
export PATH=$2:$PATH CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1
mount -t tmpfs private /run
cat >/run/config.toml <<'TOML'
version = 4
disabled_plugins = [
  "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime",
  "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri",
]
TOML
containerd --config /run/config.toml --root "$store" --log-level error &
trap 'kill $!; wait' EXIT
until [[ -S /run/containerd/containerd.sock ]]; do kill -0 $! && sleep 0.1; done
for namespace in default k8s.io; do
  for image in "$images"/*.tar; do ctr -n "$namespace" images import --snapshotter overlayfs "$image" >/dev/null; done
done
