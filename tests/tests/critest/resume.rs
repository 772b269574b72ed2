//! Pods with `smolder.resume` on a node that has no bucket.

use smolder_tests::cri::Registry;
use smolder_tests::host::Undo;
use smolder_tests::*;

/// Runs `script` after [`cri::RESUME_PRELUDE`], removes all that it has made, and returns its output.
fn on_a_node(script: &str) -> String {
    let _node = Registry::start(false);
    let _pods = Undo(cri::RESUME_CLEAN_UP.into());
    sh(&format!("{}{script}", cri::RESUME_PRELUDE))
}

#[test]
fn the_next_pod_continues_the_processes_and_the_files_of_the_last() {
    let script = r#"pod one; start app; app=$last; start sidecar; count $app; count $last; count $last
        refusal 'is in use on this node' pod twin
        crictl stop -t 30 $app > /dev/null; crictl inspect -o go-template --template '{{.status.exitCode}}' $app
        remove; pod two; start sidecar; count $last; smolder standby team/two; remove
        pod three; start app; count $last; crictl logs $last; start sidecar; count $last; crictl exec $last cat /data/app"#;
    assert_eq!(
        on_a_node(script),
        "1 1\n1 1\n2 1 2\nis in use on this node\n143\n3 1 2 3\n2 1 2\ncount 2\n4 1 2 3 4\n1\n2"
    );
}

#[test]
fn a_pod_that_does_not_fit_leaves_the_state_and_a_restart_does_not_keep_it() {
    let script = r#"pod one; start app; count $last; remove
        memory=128m refusal 'the state is kept' pod small
        pod two; image=python refusal 'ran another image' start app; remove
        pod three; start app; count $last; crictl stop $last > /dev/null; crictl rm $last > /dev/null; start app; count $last; remove
        smolder state ls | awk 'NR > 1 {print $1}'; smolder state rm team/agent; pod four; start app; count $last"#;
    assert_eq!(
        on_a_node(script),
        "1 1\nthe state is kept\nran another image\n2 1 2\n1 1 2 1\nteam/agent\n1 1"
    );
}

#[test]
fn a_pods_checkpoint_can_be_exported() {
    let script = r#"annotation='"smolder.ttl": "1h"' pod one; start app; count $last; smolder checkpoint team/one warm
        smolder export team/warm warm.smolder; remove; smolder forget team/warm; smolder import warm.smolder
        annotation='"smolder.from": "warm"' pod two; start app; crictl exec $last sh -c 'echo > /in; cat /out'"#;
    assert_eq!(on_a_node(script), "1 1\nteam/warm\nteam/warm\n2");
}

#[test]
fn a_mapped_file_a_fifo_and_a_grown_guest_go_on() {
    let script = r#"memory=384m more='"smolder.memory.max": "1g"' image=python
        command="python3 -c 'import mmap, os; file = os.open(b\\\"/data/map\\\", os.O_RDWR | os.O_CREAT); os.ftruncate(file, 2); \
            page = mmap.mmap(file, 2); os.mkfifo(b\\\"/data/fifo\\\"); page[0] = 97; page[1:] = open(b\\\"/data/fifo\\\").read(1).encode(); page.flush()'"
        pod one; start app; until crictl exec $last test -p /data/fifo 2> /dev/null; do sleep .2; done
        crictl update --memory 600000000 $last > /dev/null; smolder standby team/one; head -c 1 one/volumes/*/data/map; echo; remove
        pod two; command='printf b > /data/fifo; sleep infinity' start new; start app
        until [[ $(tr -d '\0' < two/volumes/*/data/map) == ab ]]; do sleep .2; done; smolder inspect --json team/two | grep -oP 'guest_memory_bytes":\K\d+'"#;
    assert_eq!(on_a_node(script), format!("a\n{}", 768 << 20));
}
