# shellcheck shell=bash
# Prepares the tools and layers for `smolder-bench unpack`, which runs outside the lab as root. Source lab-parts.sh first.

# Builds what the cache lacks, and sets UNPACK_ENV to the benchmark's variables in the form of arguments for `env`.
# shellcheck disable=SC2034
bench_unpack_env() {
  local tools unpackers layers
  need_packages mmdebstrap debian-archive-keyring
  tools=$(containerd_tools)
  unpackers=$(erofs_tools)
  layers=$(cached layers build_debian_layers)
  UNPACK_ENV=("PATH=$tools:$unpackers/bin:$PATH" "SMOLDER_BENCH_LAYERS=$layers")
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
