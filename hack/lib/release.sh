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
  archive=$(CARGO_TARGET_DIR=$1/target "$1/source/hack/package")
  mv "$archive" "$1/package.tar.gz"
  rm -rf "$1/source" "$1/target"
}
