# shellcheck shell=bash
# Runs all suites in an order that keeps every core busy. Source suites.sh first.
#
# 1. The package and the labs' test programs are built, while the labs' parts are fetched and built.
# 2. Each suite that needs a lab to itself goes to the next free lab. Each lab then takes tests from one common queue.
#    Meanwhile clippy and the unit tests are compiled with the CPU time that the labs leave unused.
# 3. The suites that need no lab run last, so that their tests do not have to compete with the labs.

# The suites that need a lab to themselves, with the longest first. The default run has only the last four.
FULL_RUN_SUITES=(containerd overlayfs kubernetes upgrade reboot)
EXCLUSIVE_SUITES=(${FULL:+"${FULL_RUN_SUITES[@]}"} sdk docker workloads ext4)

run_all_suites() {
  local selected queue suite target precompile_jobs=()
  # shellcheck disable=SC2034 # The kubernetes suite reads it.
  local is_running_all_suites=yes

  build_everything
  check_test_lists "${QUEUED_TARGETS[@]}"
  selected=$(for target in "${QUEUED_TARGETS[@]}"; do list_tests "$target" | longest_first; done | tests_of_this_run)
  mapfile -t queue <<<"$selected"
  record build passed "$SECONDS"

  precompile_host_suites
  labs_up
  each_lab work_in_lab "${queue[@]}"
  for target in "${QUEUED_TARGETS[@]}"; do record_queued_target "$target" "${queue[@]}"; done
  count_specs critest
  step "The labs were done after $(format_duration "$SECONDS")"

  # A failure to compile shows again in the suite that it belongs to.
  wait "${precompile_jobs[@]}" || true
  for suite in ${FULL:+remote} lint unit snapshotter; do run_suite "$suite"; done
  print_results
}

# Prints the tests on stdin that this run includes, in their order, and says on stderr how many it leaves out.
tests_of_this_run() {
  local tests included
  if [[ ${FULL:-} ]]; then
    cat
    return
  fi
  tests=$(cat)
  included=$(grep -Ef <(patterns default) <<<"$tests")
  step "This run has $(wc -l <<<"$included") of the $(wc -l <<<"$tests") tests of: ${QUEUED_TARGETS[*]}"
  echo "$included"
}

build_everything() {
  local job
  need_go
  # Fetching and unpacking use one core or none, so they go on beside the compiler.
  fetch_lab_parts &
  job=$!
  at_exit "wait $job 2>/dev/null"
  need_package
  build_test_programs "${QUEUED_TARGETS[@]}" docker workloads ${FULL:+containerd kubernetes upgrade reboot}
  [[ -z ${FULL:-} ]] || release_package >/dev/null
  wait "$job"
}

fetch_lab_parts() {
  exec 9>"$CACHE/lock"
  flock 9
  lab_parts
  cri_tools >/dev/null
  erofs_tools >/dev/null
  docker_tools >/dev/null
  sdk_tools >/dev/null
  need_minio
  workload_image web >/dev/null
  [[ -z ${FULL:-} ]] || cached kubernetes fetch_kubernetes >/dev/null
  [[ -z ${FULL:-} ]] || containerd_tests >/dev/null
}

# Starts compiling what the lint and unit suites need, and adds the jobs' PIDs to `precompile_jobs`.
precompile_host_suites() {
  local targets
  targets=$(unit_target_flags)
  start_at_idle_priority "${CLIPPY[@]}"
  # shellcheck disable=SC2086 # The flags are separate words.
  start_at_idle_priority cargo test "${CARGO_FLAGS[@]}" $targets --no-run
}

# start_at_idle_priority COMMAND...: starts a cargo command in the background, with the lowest CPU priority.
#
# A kernel with autogroups shares the CPU evenly among sessions, whatever their processes' nice values, and each QEMU
# is a session. So the command gets a session of its own, whose priority is lowered too. The kernel refuses that to
# users other than root for 100 ms after the last such change.
start_at_idle_priority() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  CARGO_TERM_QUIET=true setsid bash -c 'echo 19 2>/dev/null >/proc/self/autogroup; exec nice -n 19 "$@"' bash "$@" &
  precompile_jobs+=($!)
  at_exit "stop_job $!"
  sleep 0.2
}

# stop_job PID: ends the process group of a background job of this shell, unless the job has finished.
stop_job() {
  if jobs -pr | grep -qx "$1"; then kill -- "-$1"; fi
}

# work_in_lab TEST...: does one lab's part of the run. The arguments are the common queue.
work_in_lab() {
  local suite cri
  for suite in "${EXCLUSIVE_SUITES[@]}"; do
    mkdir "$TEST_DIR/$suite.claimed" 2>/dev/null || continue
    LABS=$LAB run_suite "$suite"
    # Kubernetes leaves its settings on the node, and a suite that failed may have left anything.
    if [[ $suite == kubernetes ]] || grep -q "^$suite FAILED" "$TEST_DIR/results"; then
      lab_stop
      lab_up
    fi
  done
  cri=$(cri_tools)
  lab_install_cri_tools "$cri"
  take_tests xfs "$@"
}

# run_suite SUITE: runs a suite and records its result. The suite stops at its first error, and this script goes on.
run_suite() {
  local start=$SECONDS status result=passed
  step "Suite: $1"
  # bash would ignore `set -e` throughout the suite if the subshell were the left side of `||`.
  set +e
  (
    set -e
    "suite_$1"
  )
  status=$?
  set -e
  ((status == 0)) || result=FAILED
  record "$1" "$result" "$((SECONDS - start))"
}

# record_queued_target TARGET TEST...: records the result of the target's tests, and the sum of their times.
record_queued_target() {
  local target=$1 tests seconds result=passed
  mapfile -t tests < <(printf '%s\n' "${@:2}" | grep "^$target/")
  check_passed xfs "${tests[@]}" || result=FAILED
  seconds=$({ cat "$TEST_DIR/xfs/$target"/*/seconds || true; } | awk '{ sum += $1 } END { print sum + 0 }')
  record "$target" "$result" "$seconds"
}

# record SUITE RESULT SECONDS: prints a suite's result, and keeps it for the table at the end.
record() {
  step "$1: $2, in $(format_duration "$3")"
  echo "$*" >>"$TEST_DIR/results"
}

# Prints the longest tests and each suite's result, and fails unless every suite ran and passed.
print_results() {
  local suite result seconds
  step "The longest tests in the labs, in seconds:"
  (cd "$TEST_DIR" && grep . ./*/*/*/seconds) | sed -E 's|^\./(.*)/seconds:(.*)|\2 \1|' | sort -rn | sed -n '1,20s/^/  /p'

  step "Results. Labs run side by side, so the times add up to more than the run's $(format_duration "$SECONDS"):"
  while read -r suite result seconds; do
    printf '  %-12s %-7s %7s\n' "$suite" "$result" "$(format_duration "$seconds")"
  done <"$TEST_DIR/results"
  [[ ${FULL:-} ]] || printf '  %-12s runs only with FULL=1, or when named\n' "${FULL_RUN_SUITES[@]}" remote

  for suite in "${EXCLUSIVE_SUITES[@]}"; do
    grep -q "^$suite " "$TEST_DIR/results" || die "the suite $suite did not run"
  done
  if grep -q FAILED "$TEST_DIR/results"; then die "not every suite passed"; fi
}
