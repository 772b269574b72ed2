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
    let script = r#"start "$counter" --annotation smolder.memory=256MiB; ready; count box 1
        quietly checkpoint create --checkpoint-dir "$PWD" --leave-running box one; count box 2
        quietly kill box; quietly wait box
        quietly start --checkpoint-dir "$PWD" --checkpoint one box
        inside 'cat /count; kill -USR1 1; until grep 2 /count; do sleep .1; done'"#;
    assert_eq!(smolder(script), "count 1\ncount 2");
}
