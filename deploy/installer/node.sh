#!/bin/sh
# node.sh install | uninstall: does that on the node, from a privileged pod with hostPID, and then idles.
# Neither ends a running pod, and nor does the end of this one.
set -eu
trap 'exit 143' TERM

on_node() { nsenter -t 1 -m -n -- "$@"; }

# The node's own tools run the installation, so it must see these files under its own root.
stage=/var/lib/smolder-installer
on_node sh -ec "rm -rf $stage; mkdir -m 700 $stage"
cp -R /opt/smolder/. "/proc/1/root$stage"

case $1 in
  install)
    # A file that Smolder cannot read would fail every new pod, so it is tried before it is put in place.
    cp -L /etc/smolder/config.toml "/proc/1/root$stage"
    on_node env SMOLDER_CONFIG=$stage/config.toml $stage/smolder ls >/dev/null
    on_node install -D -m 644 $stage/config.toml /etc/smolder/config.toml
    on_node $stage/smolder install --firecracker $stage/firecracker --kernel-root $stage/kernel
    on_node $stage/smolder doctor
    ;;
  uninstall)
    # It refuses while a pod uses Smolder, and nothing tells a node's pod when the last has gone.
    until on_node $stage/smolder uninstall; do sleep 10 & wait $!; done
    ;;
esac
on_node rm -r $stage
touch /done
sleep infinity & wait $!
