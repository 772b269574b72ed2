#!/usr/bin/env bash
# Runs in the lab, and shows the steps of hack/demo.
set -euo pipefail
log=$(mktemp) shown=0
trap 'ctr task rm -f demo &>/dev/null || true; ctr container rm demo; rm "$log"' EXIT

# show COMMAND...: prints a command as if it were typed, and runs it.
show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

# follow COUNT: prints the next COUNT lines of the container's output, and waits for them if necessary.
follow() {
  local wanted=$((shown + $1))
  timeout 300 head -n "$((wanted - shown))" < <(tail -n "+$((shown + 1))" -f --pid=$$ "$log")
  shown=$wanted
}

show ctr run -d --snapshotter smolder --runtime io.containerd.smolder.v2 --log-uri "file://$log" \
  localhost/python:lab demo python3 -uc '
import itertools, time
for n in itertools.count(1):
    print("count", n, "at", time.strftime("%T"))
    time.sleep(1)'
follow 3
show pgrep -l firecracker

show ctr task pause demo
follow "$(($(wc -l <"$log") - shown))"
show ctr task ls
show pgrep -l firecracker || echo "(none: the sandbox is only files now)"
show sleep 5

show ctr task resume demo
follow 3
