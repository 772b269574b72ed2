# shellcheck shell=bash
# Defines the paths and helpers that every script in hack/ uses, and installs the build tools.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${SMOLDER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/smolder}
# This is where cargo puts the programs, as a path from $REPO or an absolute one.
PROGRAMS_DIR=${CARGO_TARGET_DIR:-target}/x86_64-unknown-linux-gnu/release
export REPO CACHE PROGRAMS_DIR
export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:/usr/sbin:/sbin
mkdir -p "$CACHE"

# step TEXT: tells the user what the script does next.
step() { printf '==> %s\n' "$*" >&2; }

# die TEXT: prints an error and ends the script.
die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# format_duration SECONDS: prints a duration such as 2m05s.
format_duration() { printf '%dm%02ds' "$(($1 / 60))" "$(($1 % 60))"; }

# at_exit COMMAND: runs a command when this shell or subshell exits, before the commands that were added earlier.
at_exit() {
  [[ ${exit_commands_owner:-} == "$BASHPID" ]] || exit_commands=''
  exit_commands_owner=$BASHPID
  exit_commands="$1 || true; $exit_commands"
  trap 'eval "$exit_commands"' EXIT
}

# need_packages PACKAGE...: installs those of the Debian packages that are missing.
need_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  step "Installing ${missing[*]}"
  {
    flock 8
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
  } 8>"$CACHE/packages.lock"
}

# cached NAME BUILDER INPUT...: prints the path of a directory in the cache that `BUILDER DIR` has filled.
# When the function BUILDER or an input file changes, the directory is built again and its older versions are removed.
cached() {
  local name=$1 builder=$2 dir
  shift 2
  dir=$CACHE/$name-$({ declare -f "$builder" && cat /dev/null "$@"; } | sha256sum | cut -c1-12)
  if [[ ! -d $dir ]]; then
    as_root rm -rf --one-file-system "$CACHE/$name"-*
    mkdir "$dir.partial"
    "$builder" "$dir.partial" >&2
    mv "$dir.partial" "$dir"
  fi
  echo "$dir"
}

# unpack_installers DIR: unpacks Debian 13's go and rustup, which can fetch current toolchains. The go and rustup
# of older distributions cannot.
unpack_installers() {
  need_packages mmdebstrap debian-archive-keyring
  step "Fetching the Go and Rust installers"
  as_root mmdebstrap --quiet --variant=extract --include=golang-go,rustup --skip=setup/mknod trixie "$1"
}

# Installs a C compiler, and the Rust version that Cargo.toml asks for unless that or a later one is present.
need_rust() {
  need_packages build-essential ca-certificates
  local installers wanted have
  wanted=$(sed -n 's/^rust-version = "1\.\([0-9]*\)"/\1/p' "$REPO/Cargo.toml")
  have=$(cargo clippy --version 2>/dev/null | grep -oP '0\.1\.\K\d+' || echo 0)
  ((have >= wanted)) && cargo fmt --version &>/dev/null && return
  step "Installing Rust 1.$wanted"
  if ! command -v rustup >/dev/null; then
    installers=$(cached installers unpack_installers)
    (exec -a rustup-init "$installers/usr/bin/rustup" -y --no-modify-path --default-toolchain none) >&2
  fi
  export RUSTUP_TOOLCHAIN=1.$wanted
  rustup toolchain install --no-self-update --profile minimal -c clippy -c rustfmt "$RUSTUP_TOOLCHAIN" >&2
}

# Puts a go command on PATH that can fetch the toolchain which a go.mod asks for.
need_go() {
  export GOTOOLCHAIN=auto CGO_ENABLED=0
  [[ $(go env GOTOOLCHAIN 2>/dev/null) == auto ]] && return
  local installers
  installers=$(cached installers unpack_installers)
  PATH=$installers/usr/lib/go/bin:$PATH
}
