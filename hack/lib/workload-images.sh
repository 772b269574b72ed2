# shellcheck shell=bash
# Builds the images of the workloads suite from Debian's packages. Source env.sh first.

# workload_image NAME: prints the directory that holds NAME.tar, the archive of localhost/NAME:lab.
workload_image() {
  need_packages mmdebstrap debian-archive-keyring
  WORKLOAD=$1 cached "workload_$1" build_workload_image
}

build_workload_image() {
  local packages volumes='' digest
  case $WORKLOAD in
    web) packages=nginx,redis-server ;;
    postgres) packages=postgresql ;;
    node) packages=nodejs ;;
    cc) packages=gcc,libc6-dev,make ;;
    system) packages=systemd,systemd-sysv,bubblewrap,bindfs,fuse3,iproute2,nftables,wireguard-tools,iputils-ping ;;
    docker) packages=docker.io,docker-cli,iptables,busybox-static volumes='"/var/lib/docker": {}' ;;
    *) die "there is no workload image '$WORKLOAD'" ;;
  esac
  step "Building the image $WORKLOAD (a minute, once)"
  # Documents and PostgreSQL's just-in-time compiler are left out, because each megabyte is slow to import under emulation.
  as_root mmdebstrap --quiet --variant=essential --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
    --dpkgopt='path-exclude=/usr/lib/*/lib'{LLVM,z3}'*' trixie "$1/root"
  as_root tar c --numeric-owner -C "$1/root" --exclude={'./dev/*',./etc/{hostname,resolv.conf}} . >"$1/layer"
  as_root rm -rf --one-file-system "$1/root"
  digest=$(sha256sum <"$1/layer" | cut -c1-64)
  cat >"$1/config.json" <<JSON
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]},
 "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], "Cmd": ["sh"], "Volumes": {$volumes}}}
JSON
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/$WORKLOAD:lab\"], \"Layers\": [\"layer\"]}]" \
    >"$1/manifest.json"
  tar cf "$1/$WORKLOAD.tar" --remove-files -C "$1" manifest.json config.json layer
}
