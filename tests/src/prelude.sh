# shellcheck shell=bash
# What every scenario begins with: an empty working directory, and short names for long commands.
# A network more than doubles the time of a run under emulation, so only scenarios about networks have one.
export BUSYBOX=localhost/busybox:lab PYTHON=localhost/python:lab
work=$(mktemp -d) undo=
cd "$work" || exit
trap 'set +e; { eval "$undo"; } >/dev/null; rm -rf "$work"' EXIT

# later COMMAND: runs a command when the script ends. The last command that was added runs first.
later() { undo="$*; $undo"; }

run() { client run --runtime "$RUNTIME" "$@"; }

# once SCRIPT FLAG...: runs a script in a container that is then removed. The container keeps no log.
once() { run --rm --network "${NET:-none}" --log-driver none "${@:2}" "${IMAGE:-$BUSYBOX}" sh -ec "$1"; }

# start SCRIPT FLAG...: runs a script in the background, in the container `box`.
start() {
  later "client rm -fv ${NAME:-box}"
  run -d --name "${NAME:-box}" --network "${NET:-none}" "${@:2}" "${IMAGE:-$BUSYBOX}" sh -ec "$1" >/dev/null
}

idle() { start 'trap exit TERM; sleep infinity & wait' --log-driver none "$@"; }

inside() { client exec box sh -ec "$1"; }

quietly() { client "$@" >/dev/null; }

await() {
  between_steps wait
  until "$@" &>/dev/null; do sleep 0.5; done
}

# client VERB ARGUMENT...: runs nerdctl, or the program that CLIENT names.
client() {
  between_steps "$1"
  command "${CLIENT:-nerdctl}" "$@"
}

nerdctl() { client "$@"; }

docker() { client "$@"; }

# start_dockerd FLAG...: runs dockerd in the container `box`, and waits until it answers.
# dockerd gives its containerd 15 s to start, which is little under emulation. So containerd's program is read beforehand,
# and nothing else uses the CPU or puts the sandbox in standby until dockerd has got past that point.
start_dockerd() {
  NET=bridge start 'containerd --version; exec dockerd' --privileged "$@"
  forced='' inside 'until [ -d /var/lib/docker/network ]; do sleep 5; done'
  forced='' await inside 'docker info'
}

# Writes all.tar. Docker 26 never unmounts a container that it has exported, whichever runtime ran the container.
export_box() {
  docker export -o all.tar box
  undo+="umount -q $(command docker inspect -f '{{.GraphDriver.Data.MergedDir}}' box);"
}

forced=
force_standby() { forced=yes; }

# between_steps VERB: after force_standby, puts every sandbox in standby. A step that only watches would wait
# for ever on a suspended sandbox, so for such a step the sandbox is woken again.
between_steps() {
  local socket id verbs=(standby) verb said
  [[ $1 != @(wait|logs) ]] || verbs+=(wake)
  for socket in /run/smolder/sandboxes/{default,moby}/*.sock; do
    [[ $forced && -S $socket ]] || continue
    id=${socket##*/}
    for verb in "${verbs[@]}"; do
      said=$(smolder "$verb" "${id%.sock}" 2>&1 </dev/null) || [[ $said =~ paused|not\ running|no\ sandbox ]] || { echo "$said" && exit 1; }
    done
  done
}
