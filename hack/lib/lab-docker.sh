#!/usr/bin/env bash
# Runs in the lab: `lab-docker.sh on` starts the dockerd in /opt/lab/docker, with the lab's busybox image. `off` removes it.
set -euo pipefail

if [[ $1 == on ]]; then
  mkdir -p /usr/local/lib/docker/cli-plugins
  ln -sf /opt/lab/docker/{docker,dockerd,docker-proxy} /usr/local/bin
  ln -sf /usr/bin/tini-static /usr/local/bin/docker-init
  ln -sf /opt/lab/docker/docker-compose /usr/local/lib/docker/cli-plugins
  systemctl -q is-active docker || systemd-run --collect -qu docker --service-type notify -p TimeoutStartSec=300 \
    dockerd --containerd /run/containerd/containerd.sock
  docker load -qi /opt/lab/images/busybox.tar >/dev/null
else
  # Docker's firewall rules would drop the traffic of the other tests' bridges.
  systemctl stop docker
  rm -rf /var/lib/docker /usr/local/bin/docker{,d,-proxy,-init}
  ip link del docker0
  for table in filter nat; do iptables -t $table -S | grep -i docker | sed -n 's/^-A/-D/p' | xargs -rL1 iptables -t $table; done
  iptables -P FORWARD ACCEPT
fi
