#!/bin/sh
# node.sh install | uninstall
#
# Installs or uninstalls Smolder on the node, from a privileged pod with hostPID, and then idles.
# Running pods are disturbed neither by these actions nor by the end of this pod.
set -eu
trap 'exit 143' TERM

on_node() { nsenter -t 1 -m -n -- "$@"; }

# The installation runs with the node's own tools, so the files are copied to the node's filesystem.
stage=/var/lib/smolder-installer
on_node sh -ec "rm -rf $stage; mkdir -m 700 $stage"
cp -R /opt/smolder/. "/proc/1/root$stage"

case $1 in
  install)
    # An invalid configuration would fail every new pod, so it is tested before it is put in place.
    cp -L /etc/smolder/config.toml "/proc/1/root$stage"
    on_node env SMOLDER_CONFIG=$stage/config.toml $stage/smolder ls >/dev/null
    on_node install -D -m 644 $stage/config.toml /etc/smolder/config.toml
    on_node $stage/smolder install --firecracker $stage/firecracker --kernel-root $stage/kernel
    on_node $stage/smolder doctor
    ;;
  uninstall)
    # `smolder uninstall` refuses while a pod uses Smolder. No event says when the last such pod is gone, so this retries.
    until on_node $stage/smolder uninstall; do sleep 10 & wait $!; done
    ;;
esac
on_node rm -r $stage
touch /done
sleep infinity & wait $!
