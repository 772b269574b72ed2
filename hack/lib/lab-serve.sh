#!/usr/bin/env bash
# lab-serve.sh on|off: runs in the lab. `on` starts the API's server, and prints a key for it.
# `off` stops the server, and fails if a sandbox has left anything behind.
set -euo pipefail
config=/etc/smolder/config.toml

if [[ $1 == on ]]; then
  mkdir -p "${config%/*}"
  touch "$config"
  cp "$config" "$config.before"
  cat >>"$config" <<'TOML'
[serve]
pull = ["127.0.0.1:5000/allowed"]
templates = { base = "localhost/busybox:lab" }
TOML
  systemctl start smolder-serve
  key=$(smolder key create tests --max-sandboxes 200)
  curl -fs --retry 30 --retry-connrefused --retry-delay 1 -H "X-API-Key: $key" 127.0.0.1:7480/sandboxes >/dev/null
  echo "$key"
else
  systemctl stop smolder-serve
  smolder key rm tests
  mv "$config.before" "$config"
  left=$(
    ctr containers ls -q
    smolder log --json | grep -vx '\[\]' || true
    pgrep -a 'containerd-shim|firecracker|smolder-files' || true
    ip -o link show type veth
  )
  [[ -z $left ]] || echo "left behind: $left" >&2
  [[ -z $left ]]
fi
