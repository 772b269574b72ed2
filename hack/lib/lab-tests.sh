# shellcheck shell=bash
# Runs tests in several labs at once. Source env.sh and lab-vm.sh first, and set TEST_DIR.
#
# A test is named TARGET/NAME, after its target in tests/tests. A queue is a list of tests and a directory in TEST_DIR.
# Each lab goes through the whole list, and claims a test by creating the test's directory. A lab runs one test at a
# time, because each test checks that it has left nothing behind on the whole machine.

# The numbers of the labs to use. The default is one lab for each core, up to four.
LABS=${LABS:-$(seq -s ' ' "$(($(nproc) < 4 ? $(nproc) : 4))")}

# Every cargo command selects the whole workspace. Another selection would enable other features of the
# dependencies, and so compile them again.
CARGO_FLAGS=(--release --locked --workspace)

# The targets of tests/ whose tests are independent of each other, so that any lab can run any test. They run in this
# order, with critest last because it leaves its images in the lab.
QUEUED_TARGETS=(e2e faults nerdctl critest)

# in_lab N COMMAND...: runs a command with the lab_* functions and hack/lab directed at lab N.
in_lab() {
  local -x LAB=$1
  LAB_DIR=$CACHE/lab$1 "${@:2}"
}

# each_lab COMMAND...: runs a command for all labs at once, and fails if it fails for any.
each_lab() {
  local lab job jobs=() status=0
  for lab in $LABS; do
    in_lab "$lab" "$@" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=$?; done
  return "$status"
}

# Builds the working tree's package once, for every `hack/lab up` of this run to install.
need_package() {
  [[ ${LAB_PACKAGE:-} ]] || LAB_PACKAGE=$("$REPO/hack/package")
  export LAB_PACKAGE
}

# Brings up the labs for the rest of this run. The labs that were down before are stopped when the run ends.
labs_up() {
  [[ -z ${labs_are_up:-} ]] || return 0
  local lab
  need_package
  for lab in $LABS; do
    in_lab "$lab" lab_is_up || at_exit "in_lab $lab lab_stop"
  done
  each_lab lab_up
  labs_are_up=yes
}

# Runs `hack/lab up`. If that boots the lab, the lab is marked as fresh until a test runs in it.
lab_up() {
  if lab_is_up; then
    rm -f "$LAB_DIR/fresh"
    "$REPO/hack/lab" up
  else
    "$REPO/hack/lab" up && touch "$LAB_DIR/fresh"
  fi
}

# Replaces the lab with a newly booted one, unless it is still fresh.
lab_make_fresh() {
  [[ ! -e $LAB_DIR/fresh ]] || return 0
  lab_stop
  lab_up
}

# build_test_programs TARGET...: builds the targets' programs into TEST_DIR/programs, unless they are there.
build_test_programs() {
  local target messages program flags=()
  for target; do
    [[ -e $TEST_DIR/programs/$target ]] || flags+=(--test "$target")
  done
  ((${#flags[@]})) || return 0
  messages=$(cargo test "${CARGO_FLAGS[@]}" "${flags[@]}" --no-run --message-format=json-render-diagnostics)
  for target; do
    program=$(grep -oP "\"executable\":\"\K[^\"]*/deps/$target-[^\"]*" <<<"$messages") || continue
    install -D "$program" "$TEST_DIR/programs/$target"
  done
}

# list_tests TARGET [FILTER...]: prints the target's tests that the filters select. The filters are libtest's.
list_tests() {
  "$TEST_DIR/programs/$1" --list "${@:2}" | sed -n "s|^\(.*\): test$|$1/\1|p"
}

# patterns LIST: prints each line of one list in hack/test-lists.txt as a regular expression for TARGET/NAME.
patterns() {
  awk -v heading="[$1]" '
    /^\[/ { is_inside = $0 == heading; next }
    is_inside && /^[^#]/ { if (!sub("/\\^", "/")) sub("/", "/.*"); print "^" $0 }' "$REPO/hack/test-lists.txt"
}

# only_listed LIST: prints the tests on stdin that are in the list, in the list's order.
only_listed() {
  local tests pattern
  tests=$(cat)
  patterns "$1" | while read -r pattern; do
    grep -E "$pattern" <<<"$tests" || true
  done | awk '!seen[$0]++'
}

# except_listed LIST: prints the tests on stdin that are not in the list.
except_listed() { grep -vEf <(patterns "$1") || true; }

# check_test_lists TARGET...: fails if a line of hack/test-lists.txt matches no test, as happens when a test is renamed.
# The arguments are the targets whose programs are built. Lines about the other queued targets are not checked.
check_test_lists() {
  local tests list pattern target unmatched=()
  tests=$(for target; do list_tests "$target"; done)
  for list in first default full ext4 ext4-full; do
    while read -r pattern; do
      target=${pattern%%/*}
      target=${target#^}
      if [[ " ${QUEUED_TARGETS[*]} " == *" $target "* && " $* " != *" $target "* ]]; then continue; fi
      grep -qE "$pattern" <<<"$tests" || unmatched+=("$pattern")
    done < <(patterns "$list")
  done
  ((${#unmatched[@]} == 0)) || die "these patterns from hack/test-lists.txt match no test: ${unmatched[*]}"
}

# Prints the tests on stdin that a named suite includes, and names the others on stderr.
without_long_tests() {
  local tests left_out
  if [[ ${FULL:-} ]]; then
    cat
    return
  fi
  tests=$(cat)
  left_out=$(only_listed full <<<"$tests")
  if [[ $left_out ]]; then
    step "These run only with FULL=1, or when named:"
    awk '/::runc$/ { runc++; next } { print "  " $0 } END { if (runc) print "  " runc " runs under runc" }' \
      <<<"$left_out" >&2
  fi
  except_listed full <<<"$tests"
}

# Prints the tests on stdin with the longest first, so that no lab is left alone with a long test at the end.
longest_first() {
  local tests
  tests=$(cat)
  only_listed first <<<"$tests"
  except_listed first <<<"$tests"
}

# take_tests QUEUE TEST...: runs, in one lab, each test of the queue that no other lab has claimed.
take_tests() {
  local queue=$1 test
  shift
  rm -f "$LAB_DIR/fresh"
  lab_copy tests "$TEST_DIR/programs"
  for test; do
    mkdir -p "$TEST_DIR/$queue/${test%/*}"
    if mkdir "$TEST_DIR/$queue/$test" 2>/dev/null; then run_test "$test" "$TEST_DIR/$queue/$test"; fi
  done
}

# run_test TEST DIR: runs a test in the lab and prints its result. DIR gets `log`, `seconds`, and `passed` if it passed.
run_test() {
  local test=$1 dir=$2 start=$SECONDS variable settings='' name=${1#*/} result=FAILED
  for variable in FULL SEED SUSPENDED STEPS FAULT SNAPSHOTTER; do settings+=${!variable:+$variable=${!variable@Q} }; done
  # libtest also exits with 0 when it has run no test.
  if lab_run "$settings/opt/lab/tests/${test%/*} --exact ${name@Q}" &>"$dir/log" </dev/null &&
    grep -q '^test result: ok. 1 passed' "$dir/log"; then
    result=ok
    touch "$dir/passed"
  else
    cat "$dir/log"
  fi
  echo "$((SECONDS - start))" >"$dir/seconds"
  echo "test $test ... $result ($(<"$dir/seconds") s)"
  [[ $result != ok ]] || sed -n 's/.*seen: /  /p' "$dir/log"
}

# check_passed QUEUE TEST...: fails, and names the tests, unless all of them ran and passed.
check_passed() {
  local queue=$1 test status=0
  shift
  for test; do
    [[ ! -e $TEST_DIR/$queue/$test/passed ]] || continue
    step "Did not pass: $test (its log is $TEST_DIR/$queue/$test/log)"
    status=101
  done
  return "$status"
}

# run_queue QUEUE: runs the tests on stdin in all labs, which must be up, and fails unless all pass.
run_queue() {
  local tests
  mapfile -t tests < <(grep .)
  ((${#tests[@]})) || die "no test matches"
  each_lab take_tests "$1" "${tests[@]}"
  check_passed "$1" "${tests[@]}"
}
