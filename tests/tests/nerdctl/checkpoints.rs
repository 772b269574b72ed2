//! Checkpoints, as a user of nerdctl has them.

use smolder_tests::host::with_checkpoints;
use smolder_tests::*;

const COUNTER: &str = r#"counter='n=0; trap "n=\$((n + 1)); echo count \$n | tee /count" USR1; echo count 0; while :; do sleep 1000 & wait $! || true; done'
    ready() { await bash -c "nerdctl logs box | grep -x 'count 0'"; }
count() { quietly kill -s USR1 "$1"; await bash -c "nerdctl logs $1 | grep -x 'count $2'"; }
    "#;

fn smolder(script: &str) -> String {
    let mut output = String::new();
    tidy(|| {
        let _checkpoints = with_checkpoints();
        output = sh(&crate::with_prelude(Runtime::Smolder, &format!("{COUNTER}{script}")));
    });
    output
}

#[test]
fn clones_are_nerdctls_own_containers() {
    let script = r#"NET=bridge start "$counter" -v "$PWD:/w" --cap-drop CHOWN --label team=a; ready; count box 1
        later 'nerdctl rm -f forked started'
        smolder fork box forked 2>&1 >/dev/null | grep -o 'same bind mounts.*'
        run -d --name started -v "$PWD:/w" --cap-drop CHOWN --annotation smolder.from="$(smolder log --json box | grep -oP '"name":"\K[^"]*')" "$BUSYBOX" >/dev/null
        for name in forked started; do
            count $name 2
            nerdctl exec $name sh -ec '[ $(hostname) = $(cat /etc/hostname) ]; ip addr | grep -q "inet $(hostname -i)/"; hostname -i'
        done | uniq | wc -l
        inside 'cat /count'; nerdctl ps --filter label=team=a --format '{{.Names}}' | sort | xargs"#;
    assert_eq!(smolder(script), "same bind mounts: /w\n2\ncount 1\nbox forked");
}

#[test]
fn a_container_starts_from_nerdctls_checkpoint() {
    let script = r#"mkdir repo; echo old > repo/a
        start "$counter" --annotation smolder.memory=256MiB -v ./repo:/src --annotation smolder.staged=/src; ready; count box 1
        inside 'echo agents > /src/a'
        quietly checkpoint create --checkpoint-dir "$PWD" --leave-running box one; count box 2
        quietly kill box; quietly wait box; echo users > repo/a
        quietly start --checkpoint-dir "$PWD" --checkpoint one box
        inside 'cat /count; kill -USR1 1; until grep 2 /count; do sleep .1; done'
        ! smolder apply box; cat repo/a"#;
    assert_eq!(smolder(script), "count 1\ncount 2\nusers");
}

#[test]
fn an_execs_capabilities_come_back_with_a_rollback_across_a_reset() {
    let script = r#"idle; nerdctl exec -d --privileged box sleep infinity
        { smolder checkpoint box before; smolder reset box; smolder rollback box before; smolder checkpoint box after; } > /dev/null
        { timeout 60 nerdctl run --rm --network none --runtime "$RUNTIME" --annotation smolder.from=after "$BUSYBOX" 2>&1 || true; } | grep -o 'it has CAP_'"#;
    assert_eq!(smolder(script), "it has CAP_");
}
