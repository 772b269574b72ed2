# shellcheck shell=bash disable=SC2016
# systemd boots as PID 1. Under it run a unit with limits, a FUSE filesystem, bubblewrap, a firewall and a VPN.
start 'exec /sbin/init' --privileged --tmpfs /run --tmpfs /run/lock -e container=smolder --stop-signal 37
await inside 'systemctl is-active multi-user.target'
inside 'systemd-run -q --unit job -p MemoryMax=32M -p TasksMax=9 sleep infinity
  cat /sys/fs/cgroup/system.slice/job.service/memory.max /proc/self/cgroup'
#> 33554432
#> 0::/init.scope

inside 'mkdir /a /b; systemd-run -q -p Type=forking bindfs /a /b; echo through > /b/file'
inside 'cat /b/file /a/file; stat -fc %T /b'
#> through
#> through
#> fuse

inside 'setpriv --reuid 1000 bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev sh -c "echo \$\$"'
#> 2

inside 'cd /tmp; umask 77; wg genkey > a; wg genkey > b; ip netns add far
  ip link add near type wireguard; ip link add far type wireguard; ip link set far netns far
  wg set near private-key a listen-port 7001 peer "$(wg pubkey < b)" allowed-ips 10.7.0.2 endpoint 127.0.0.1:7002
  ip netns exec far wg set far private-key b listen-port 7002 peer "$(wg pubkey < a)" allowed-ips 10.7.0.1
  ip address add 10.7.0.1/24 dev near; ip link set near up
  ip -n far address add 10.7.0.2/24 dev far; ip -n far link set far up'
inside 'ping -qc1 -w60 10.7.0.2 > /dev/null; echo reached
  nft "add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule ip t c ip daddr 10.7.0.2 drop"
  ping -qc1 -w2 10.7.0.2 > /dev/null 2>&1 || echo dropped'
#> reached
#> dropped
quietly stop -t 120 box
nerdctl inspect -f '{{.State.ExitCode}}' box | grep -cv 137
#> 1
