# shellcheck shell=bash
# Prepares the tools and layers for `smolder-bench unpack`, which runs outside the lab as root. Source lab-parts.sh first.

# Builds what the cache lacks, and sets UNPACK_ENV to the benchmark's variables in the form of arguments for `env`.
# shellcheck disable=SC2034
bench_unpack_env() {
  local tools unpackers layers
  need_packages mmdebstrap debian-archive-keyring
  tools=$(containerd_tools)
  unpackers=$(cached unpackers fetch_unpackers)
  layers=$(cached layers build_debian_layers)
  UNPACK_ENV=("PATH=$tools:$unpackers/bin:$PATH" "SMOLDER_BENCH_LAYERS=$layers")
}

# Fetches Debian 13's mkfs.erofs and igzip, with wrappers that run each on its own libraries. containerd's EROFS differ
# needs a recent mkfs.erofs.
fetch_unpackers() {
  local program
  step "Fetching mkfs.erofs and igzip"
  as_root mmdebstrap --quiet --variant=extract --include=erofs-utils,isal --skip=setup/mknod trixie "$1/root"
  mkdir "$1/bin"
  for program in mkfs.erofs igzip; do
    install /dev/stdin "$1/bin/$program" <<'SH'
#!/bin/sh
usr=${0%/*}/../root/usr
libraries=$usr/lib/x86_64-linux-gnu
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$usr/bin/${0##*/}" "$@"
SH
  done
}

# Builds two layers. debian-1.tar.gz is a system of about 300 MB, and debian-10.tar.gz holds ten copies of that system.
build_debian_layers() {
  local copy
  step "Building the Debian layers (a few minutes, once)"
  as_root mmdebstrap --quiet --variant=apt --include=python3,git,curl,ca-certificates,openssh-client,gnupg trixie "$1/root"
  as_root tar c --numeric-owner --sort=name --hard-dereference -C "$1/root" . | gzip -n >"$1/debian-1.tar.gz"
  mkdir "$1/copies"
  for copy in {0..9}; do as_root cp -al "$1/root" "$1/copies/$copy"; done
  as_root tar c --numeric-owner --sort=name --hard-dereference -C "$1/copies" . | gzip -n >"$1/debian-10.tar.gz"
  as_root rm -rf --one-file-system "$1"/{root,copies}
}
