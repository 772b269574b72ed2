# shellcheck shell=bash
# Builds the package of the last release, which `hack/test upgrade` and `hack/bench release` use.

RELEASE_COMMIT=60819d4f4c785a91e649c6cb1c9d36caa2753317

# Prints the path of the release's archive, and builds the archive if the cache lacks it.
release_package() {
  local dir
  dir=$(cached release build_release <(echo "$RELEASE_COMMIT"))
  echo "$dir/package.tar.gz"
}

# build_release DIR: builds the release with the release's own hack/package.
build_release() {
  local archive
  git -C "$REPO" cat-file -e "$RELEASE_COMMIT^{commit}" 2>/dev/null ||
    die "the release, commit $RELEASE_COMMIT, is not in this repository; in a shallow clone, run: git fetch --unshallow"
  step "Building the release, commit $RELEASE_COMMIT (several minutes, once)"
  mkdir "$1/source"
  git -C "$REPO" archive "$RELEASE_COMMIT" | tar x -C "$1/source"
  copy_built_dependencies "$1/target"
  archive=$(CARGO_TARGET_DIR=$1/target "$1/source/hack/package")
  mv "$archive" "$1/package.tar.gz"
  rm -rf "$1/source" "$1/target"
}

# copy_built_dependencies DIR: makes DIR a target directory with the dependencies that the working tree has built.
#
# The two trees must not share a target directory. Cargo gives a crate the same file names in both trees and judges
# it by modification times, so one tree's build could pass for the other's. The copy has no fingerprints of Smolder's
# own crates, so cargo builds all of those again.
copy_built_dependencies() {
  local built=${CARGO_TARGET_DIR:-$REPO/target}/release
  [[ -d $built/deps ]] || return 0
  mkdir -p "$1/release"
  flock "$built/.cargo-lock" cp -a --reflink=auto "$built"/{.fingerprint,build,deps} "$1/release"
  rm -rf "$1"/release/.fingerprint/smolder-*
}
