//! Smolder's own storage, as a user of nerdctl has it.

use smolder_tests::*;

fn smolder(script: &str, expected: &str) {
    tidy(|| assert_eq!(sh(&crate::with_prelude(Runtime::Smolder, script)), expected));
}

#[test]
fn an_agents_work_is_reviewed_and_applied_after_it_has_ended() {
    let script = r#"mkdir repo; echo old | tee repo/a > repo/b; later 'nerdctl rm -f box'
        run --name box --network none -v ./repo:/src --annotation smolder.staged=/src "$BUSYBOX" sh -c 'echo new > /src/a; rm /src/b'
        smolder diff box; smolder apply box /src/a; cat repo/*"#;
    smolder(
        script,
        "changed        4 B  /src/a  (staged)\ndeleted        4 B  /src/b  (staged)\nchanged /src/a\nnew\nold",
    );
}

#[test]
fn an_upper_on_disk_is_committed_and_copied_into() {
    let script = r#"idle --annotation smolder.upper=disk; inside 'echo kept > /note; rm /etc/group'
        quietly pause box; echo copied > file; quietly cp file box:/file; quietly unpause box
        later 'nerdctl rmi localhost/committed'; quietly commit box localhost/committed
        IMAGE=localhost/committed once 'cat /note /file; ls /etc/group 2>/dev/null || echo gone'"#;
    smolder(script, "kept\ncopied\ngone");
}
