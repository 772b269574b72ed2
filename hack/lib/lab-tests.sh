# shellcheck shell=bash
# Runs tests in several labs at once. A lab runs one test at a time, since each test checks that
# it has left nothing behind on the whole machine.

LABS=${LABS:-$(seq -s ' ' "$(($(nproc) < 4 ? $(nproc) : 4))")}

# in_lab N COMMAND...
in_lab() {
  local -x LAB=$1
  RUN=$CACHE/lab$1 "${@:2}"
}

each_lab() {
  local lab job jobs=() status=0
  for lab in $LABS; do
    in_lab "$lab" "$@" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=$?; done
  return "$status"
}

# They serve a whole run. Each goes down at its end, unless it was up before.
labs_up() {
  [[ -z ${labs_are_up:-} ]] || return 0
  local lab
  borrowed_labs=
  for lab in $LABS; do in_lab "$lab" lab_is_up || borrowed_labs+=" $lab"; done
  trap 'LABS=$borrowed_labs each_lab lab_stop' EXIT
  each_lab "$REPO/hack/lab" up
  labs_are_up=yes
}

# take_tests FOLDER TEST...: runs each test that no other lab has claimed in FOLDER.
take_tests() {
  local folder=$1 name start status=0 settings=''
  for name in FULL SEED SLEEPERS STEPS FAULT; do settings+=${!name:+$name=${!name@Q} }; done
  lab_copy tests "$folder/program"
  for name in "${@:2}"; do
    mkdir "$folder/$name" 2>/dev/null || continue
    start=$SECONDS
    if lab_run "$settings/opt/lab/tests/run --exact ${name@Q}" &>"$folder/$name/log" </dev/null; then
      echo "test $name ... ok ($((SECONDS - start)) s)"
      sed -n 's/.*seen: /  /p' "$folder/$name/log"
    else
      echo "$(<"$folder/$name/log")"$'\n'"test $name ... FAILED"
      status=101
    fi
  done
  return "$status"
}

# in_labs TARGET FILTER...: runs the tests of one target of tests/.
in_labs() {
  local target=$1 folder=$CACHE/tests-$1 program names name
  labs_up
  program=$(cargo test --release --locked --workspace --test "$target" --no-run --message-format=json-render-diagnostics |
    grep -oP "\"executable\":\"\K[^\"]*/deps/$target-[^\"]*")
  mapfile -t names < <("$program" --list "${@:2}" | sed -n 's/: test$//p')
  ((${#names[@]})) || die "no test matches: ${*:2}"
  rm -rf "$folder"
  install -D "$program" "$folder/program/run"
  each_lab take_tests "$folder" "${names[@]}" || return
  for name in "${names[@]}"; do
    grep -qs '^test result: ok. 1 passed' "$folder/$name/log" || die "$name did not run"
  done
}
