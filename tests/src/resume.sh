# shellcheck shell=bash
# Runs pods with `smolder.resume` through crictl. Each has an emptyDir on /data, in the place where kubelet would have it,
# and on /claim a directory that outlives the pod.
mkdir -p /var/tmp/pods/claim && cd /var/tmp/pods || exit
crictl() { command crictl -t 5m "$@"; }
smolder() { command smolder -n k8s.io "$@"; }

# pod NAME: starts a pod, and sets `pod`. The variables `annotation`, `memory` and `more` can change its annotations,
# and `namespace` its namespace.
pod() {
  local resume='"smolder.resume": "agent"'
  mkdir -p "$1/volumes/kubernetes.io~empty-dir/data"
  cat >"$1/pod.json" <<JSON
{"metadata": {"name": "$1", "namespace": "${namespace:-team}", "uid": "$1"}, "log_directory": "$PWD/$1",
 "annotations": {${annotation:-$resume}, "smolder.memory": "${memory:-256m}"${more:+, $more}},
 "linux": {"cgroup_parent": "/resume", "security_context": {"namespace_options": {"pid": 1}}}}
JSON
  pod=$(crictl runp --runtime smolder "$1/pod.json") && pod_dir=$PWD/$1
}

# create NAME: creates a container that counts in its memory, and in a file that it keeps open. This sets `last`. The variables
# `image` or `reference`, and `command`, can change the container.
create() {
  local counter=${command:-"exec 3>> /data/$1; mkfifo /in /out; while read _ < /in; do n=\$((n + 1)); echo count \$n; echo \$n >&3; echo \$n > /out; done"}
  cat >container.json <<JSON
{"metadata": {"name": "$1"}, "image": {"image": "${reference:-localhost/${image:-busybox}:lab}"}, "command": ["sh", "-c", "$counter"],
 "mounts": [{"host_path": "$pod_dir/volumes/kubernetes.io~empty-dir/data", "container_path": "/data"},
            {"host_path": "$PWD/claim", "container_path": "/claim"}],
 "envs": [{"key": "NAME", "value": "$1"}], "log_path": "$1.log", "linux": {"security_context": {"namespace_options": {"pid": 1}}}}
JSON
  last=$(crictl create --no-pull "$pod" container.json "$pod_dir/pod.json")
}

start() { create "$1" && crictl start "$last" >/dev/null; }

# count CONTAINER: prints the container's next number, and then the numbers in its file.
# shellcheck disable=SC2016 # The container's shell expands these.
count() { crictl exec "$1" sh -c 'until [ -p /out ]; do sleep .1; done; echo > /in; echo $(cat /out /data/$NAME)'; }

remove() { crictl rmp -f "$pod" >/dev/null && rm -r "$pod_dir"; }

# refusal PATTERN COMMAND...: prints the pattern if the command's output has it.
refusal() { { "${@:2}" 2>&1 || true; } | grep -om1 "$1" | sed -n 1p; }

# finish NAME COMMAND: runs a container to its end, and prints its exit status.
finish() {
  command=$2 start "$1"
  until crictl ps -q --state exited --id "$last" | grep -q .; do sleep .2; done
  crictl inspect -o go-template --template '{{.status.exitCode}}' "$last"
}

has_state() { [[ $(smolder state ls --json) =~ \"saved_unix_millis\":\ *[0-9] ]]; }

# inside COMMAND: runs a command in the container that was started last.
inside() { crictl exec "$last" sh -c "$1" 2>&1; }

await_end() {
  until crictl pods -q --state notready --id "$pod" | grep -q .; do sleep .2; done
  while crictl ps -q --pod "$pod" | grep -q .; do sleep .2; done
}

# Kills the pod's shim, and removes what is left of the pod. containerd's clean-up must have ended by then, because `remove` is quicker than kubelet.
kill_shim() {
  pkill -9 -f "^[^ ]*containerd-shim-smolder-v2 .*$pod"
  await_end
  while [[ -e /run/containerd/io.containerd.runtime.v2.task/k8s.io/$pod ]]; do sleep .2; done
  remove
}

kill_vm() { pkill -9 -x firecracker && await_end && remove; }
