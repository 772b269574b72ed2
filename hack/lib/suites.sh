# shellcheck shell=bash
# The suites of hack/test. Each is a function suite_NAME that takes the names of tests. Source lab-tests.sh first.

# The targets of tests/ that need a lab. The unit suite runs every other test target of the workspace.
LAB_TARGETS=("${QUEUED_TARGETS[@]}" docker containerd workloads reboot kubernetes upgrade remote)

CLIPPY=(cargo clippy "${CARGO_FLAGS[@]}" --all-targets -- -D warnings)

suite_lint() {
  local tools
  need_packages shellcheck
  need_go
  cargo fmt --check
  "${CLIPPY[@]}"
  shellcheck .cargo/protoc .ci/run hack/{bench,demo,fuzz,install,lab,package,test} hack/lib/*.sh tests/{src,tests/*}/*.sh deploy/*/*.sh
  "$(go -C hack/tools env GOROOT)/bin/gofmt" -d hack/tools | (! grep .)
  go -C hack/tools vet -trimpath ./snapshotsuite
  tools=$(sdk_tools)
  "$tools/current/bin/ruff" format --no-cache --diff
  "$tools/current/bin/ruff" check --no-cache
  (cd sdk/python && PYTHONPATH=$tools/current "$tools/conda/bin/python3" -m mypy --cache-dir "$CACHE/mypy" src)
}

# Prints cargo's flags for every test target that needs no lab.
unit_target_flags() {
  need_packages jq
  echo --lib --bins
  cargo metadata --locked --no-deps --format-version 1 | jq -r --args '
    .packages[] | .name as $package | .targets[] | select(.kind == ["test"]) | .name
    | select($package != "smolder-tests" or (IN($ARGS.positional[]) | not)) | "--test=" + .' "${LAB_TARGETS[@]}"
}

# Builds the snapshotter, and exports its path for the tests that run it on this machine.
need_snapshotter() {
  cargo build "${CARGO_FLAGS[@]}"
  SMOLDER_SNAPSHOTTER=$(realpath "$PROGRAMS_DIR/smolder-snapshotter")
  export SMOLDER_SNAPSHOTTER
}

# Builds containerd, and exports its directory for the tests that run it on this machine.
need_containerd() {
  SMOLDER_CONTAINERD_DIR=$(containerd_tools)
  export SMOLDER_CONTAINERD_DIR
}

suite_unit() {
  local targets tools
  need_packages attr acl libcap2-bin e2fsprogs xfsprogs git
  tools=$(erofs_tools)
  export SMOLDER_FSCK_EROFS=$tools/bin/fsck.erofs
  need_snapshotter
  need_containerd
  need_minio
  targets=$(unit_target_flags)
  # shellcheck disable=SC2086 # The flags are separate words.
  cargo test "${CARGO_FLAGS[@]}" $targets --no-fail-fast -- "$@"
}

suite_host() {
  need_snapshotter
  need_containerd
  cargo test "${CARGO_FLAGS[@]}" --test host -- "$@"
}

suite_snapshotter() {
  need_go
  need_snapshotter
  go -C hack/tools test -c -trimpath -o "$CACHE/snapshotsuite.test" ./snapshotsuite
  as_root env SMOLDER_SNAPSHOTTER="$SMOLDER_SNAPSHOTTER" "$CACHE/snapshotsuite.test" -test.root -test.v |
    grep -E '^ *(---|PASS|FAIL|panic)|(testsuite|issues|_test)\.go.*(fail|Fail|rror)'
}

# run_target TARGET [TEST_NAME...]: runs the named tests of a target, or else those that this run includes.
run_target() {
  build_test_programs "$1"
  (($# > 1)) || check_test_lists "$1"
  labs_up
  if (($# > 1)); then
    list_tests "$@"
  else
    list_tests "$1" | without_long_tests
  fi | longest_first | run_queue xfs
}

suite_e2e() { run_target e2e "$@"; }

suite_faults() { run_target faults "$@"; }

suite_nerdctl() { run_target nerdctl "$@"; }

# Runs the nerdctl scenarios with containerd's default snapshotter in place of Smolder's.
suite_overlayfs() {
  local tests
  build_test_programs nerdctl
  labs_up
  tests=$(list_tests nerdctl "$@")
  (($#)) || tests=$(without_long_tests <<<"$tests")
  SNAPSHOTTER=overlayfs run_queue overlayfs <<<"$tests"
}

# The default run has only the tests of the list `docker`.
suite_docker() {
  local docker tests status=0
  docker=${LAB_DOCKER:-$(docker_tools)}
  build_test_programs docker
  tests=$(list_tests docker "$@")
  [[ -z ${is_running_all_suites:-} || ${FULL:-} ]] || tests=$(only_listed docker <<<"$tests")
  labs_up
  each_lab lab_copy docker "$docker"
  each_lab lab_exec hack/lib/lab-docker.sh on
  run_queue xfs <<<"$tests" || status=$?
  each_lab lab_exec hack/lib/lab-docker.sh off
  return "$status"
}

# Runs all of critest, with or without FULL=1.
suite_critest() {
  local cri
  cri=$(cri_tools)
  labs_up
  build_test_programs critest
  each_lab lab_install_cri_tools "$cri"
  at_exit 'count_specs critest'
  list_tests critest "$@" | longest_first | run_queue xfs
}

# count_specs TARGET: prints how many tests of another project's suite had each outcome under runc and under Smolder.
count_specs() {
  { grep -hos '^spec: [^:]*' "$TEST_DIR/xfs/$1"/*/log || true; } | sort | uniq -c
}

# The test `timed` needs a quiet machine, so it runs only when it is named.
suite_containerd() {
  local tools
  (($#)) || set -- --skip timed
  tools=$(containerd_tests)
  build_test_programs containerd
  labs_up
  each_lab lab_copy containerd-tests "$tools"
  at_exit 'count_specs containerd'
  list_tests containerd "$@" | run_queue xfs
}

suite_ext4() {
  local tests status=0
  build_test_programs e2e faults
  check_test_lists e2e faults
  labs_up
  tests=$(list_tests e2e --skip ::runc "$@" && list_tests faults "$@")
  each_lab lab_exec hack/lib/lab-ext4.sh on
  {
    [[ -z ${FULL:-} && $# == 0 ]] || only_listed ext4-full <<<"$tests"
    only_listed ext4 <<<"$tests"
  } | run_queue ext4 || status=$?
  each_lab lab_exec hack/lib/lab-ext4.sh off
  return "$status"
}

# Each test's name begins with that of its image. The default run has only the test `web`.
suite_workloads() {
  local tests names name images=()
  [[ -z ${is_running_all_suites:-} || ${FULL:-} ]] || set -- web
  build_test_programs workloads
  tests=$(list_tests workloads "$@")
  names=$(grep -oP '/\K[^_]+' <<<"$tests" | sort -u)
  for name in $names; do images+=("$(workload_image "$name")"); done
  labs_up
  each_lab lab_copy workloads "${images[@]}"
  run_queue xfs <<<"$tests"
}

# Gives each lab the programs of a Kubernetes node, and puts those of the control plane on the PATH.
need_kubernetes() {
  local cri kubernetes lab
  need_packages openssl curl
  cri=$(cri_tools)
  kubernetes=$(cached kubernetes fetch_kubernetes)
  for lab in $LABS; do rm -f "$CACHE/lab$lab/fresh"; done
  each_lab lab_install_cri_tools "$cri"
  each_lab lab_copy kubernetes "$kubernetes/node"
  PATH=$kubernetes/conda/bin:$PATH
}

# The tests run on this machine, and use the labs 1 and 2 as two hosts.
suite_remote() {
  # shellcheck disable=SC2034 # `labs_up` reads the second. A run of all suites may have brought up only one lab.
  local LABS='1 2' labs_are_up='' PATH=$PATH
  need_minio
  build_test_programs remote
  labs_up
  need_kubernetes
  "$TEST_DIR/programs/remote" --test-threads=1 --nocapture "$@"
}

# The four suites below use only the first lab.

# The clients run on this machine, and reach the lab's server through SSH. A test name is an expression for pytest's -k.
suite_sdk() {
  local LABS=${LABS%% *} tools key port status=0
  need_packages git
  tools=$(sdk_tools)
  labs_up
  rm -f "$CACHE/lab$LABS/fresh"
  key=$(in_lab "$LABS" lab_exec hack/lib/lab-serve.sh on)
  port=$(in_lab "$LABS" lab_forward 7480)
  PATH=$tools/conda/bin:$PATH PYTHONPATH=$tools/current:$REPO/sdk/python/src PYTHONDONTWRITEBYTECODE=1 SDK_TOOLS=$tools \
    LAB_SSH_CONFIG=$CACHE/lab$LABS/ssh_config E2B_API_KEY=$key E2B_API_URL=http://127.0.0.1:$port \
    E2B_SANDBOX_URL=http://127.0.0.1:$port python3 -m pytest tests/sdk ${1:+-k "$*"} || status=$?
  in_lab "$LABS" lab_exec hack/lib/lab-serve.sh off
  return "$status"
}

suite_kubernetes() {
  local LABS=${LABS%% *} PATH=$PATH status=0
  labs_up
  build_test_programs kubernetes
  need_kubernetes
  LAB_SSH_CONFIG=$CACHE/lab$LABS/ssh_config "$TEST_DIR/programs/kubernetes" "$@" || status=$?
  # The suite's last step uninstalls Smolder. A run of all suites replaces the whole lab next.
  [[ ${is_running_all_suites:-} ]] || in_lab "$LABS" lab_up
  return "$status"
}

reboot_with_a_pod() {
  local cri
  cri=$(cri_tools)
  each_lab lab_install_cri_tools "$cri"
  list_tests reboot pods::before | run_queue xfs
  each_lab lab_reboot_with 'systemctl reboot'
  list_tests reboot pods::between | run_queue xfs
  each_lab lab_reboot_with 'echo b >/proc/sysrq-trigger'
  list_tests reboot pods::after | run_queue xfs
}

# The tests count everything that is on the machine, so they need a fresh lab.
suite_reboot() {
  local LABS=${LABS%% *}
  labs_up
  build_test_programs reboot
  each_lab lab_make_fresh
  list_tests reboot shutdown::before | run_queue xfs
  each_lab lab_reboot_with 'systemctl reboot'
  list_tests reboot shutdown::after | run_queue xfs
  list_tests reboot power_cut::before | run_queue xfs
  # This resets the machine with no shutdown, as a power cut would.
  each_lab lab_reboot_with 'echo b >/proc/sysrq-trigger'
  list_tests reboot power_cut::after | run_queue xfs
  reboot_with_a_pod
  each_lab lab_stop_boot_services
}

# A test name selects both halves of that subject. The check for leftovers runs last, and only with all subjects.
suite_upgrade() {
  local LABS=${LABS%% *} release
  need_package
  release=$(release_package)
  build_test_programs upgrade
  in_lab "$LABS" lab_is_up || at_exit "in_lab $LABS lab_stop"

  step "Installing the release in a fresh lab"
  each_lab lab_stop
  LAB_PACKAGE=$release each_lab lab_up
  list_tests upgrade --skip ::after --skip nothing_is_left ${1:+programs::} "$@" | run_queue xfs

  step "Upgrading to the working tree"
  each_lab lab_up
  {
    list_tests upgrade --skip ::before --skip nothing_is_left ${1:+programs::} "$@"
    (($#)) || list_tests upgrade nothing_is_left
  } | run_queue xfs
}
