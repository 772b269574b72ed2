//! A container's files on the host: saving the upper, restoring it, and files that the host adds to it.

use smolder_tests::host::{ROOT, fill_disk};
use smolder_tests::*;

/// Runs `script` in the container's snapshot, mounted on the host.
pub fn on_host(container: &Container, script: &str) -> Outcome {
    try_sh(&format!(
        "ctr snapshots --snapshotter smolder mounts /mnt {} | sh; trap 'cd /; umount /mnt' EXIT; cd /mnt; {script}",
        container.id
    ))
}

#[test]
fn a_failed_save_is_reported_and_leaves_the_files_of_the_last_save() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.upper.sync=1h");
        container.exec("echo before > /f").ok();
        assert_eq!(on_host(&container, "cat f").ok(), "before");
        container.exec("echo after > /f").ok();

        sh(&format!("truncate -s 0 {ROOT}/reserve"));
        let full = fill_disk(0);
        container.task("kill -s KILL").ok();
        container.wait();
        drop(full);
        on_host(&container, "true").fails_with("last task wrote is lost (cannot save the container's files");
        assert_eq!(on_host(&container, "cat f").ok(), "before");
    });
}

#[test]
fn a_file_that_does_not_fit_leaves_a_paused_task_paused_until_it_is_gone() {
    tidy(|| {
        let container = Runtime::Smolder
            .start("--annotation smolder.upper.size=2m", "echo old > /f; exec sleep infinity 3</f");
        container.exec("until [ -e /proc/1/fd/3 ]; do sleep .1; done").ok();
        container.task("pause").ok();
        on_host(&container, "echo new > f; head -c 3000000 /dev/urandom > large").ok();
        container.task("resume").fails_with("still paused: cannot give the guest the container's files");
        on_host(&container, "rm large").ok();
        container.task("resume").ok();
        assert_eq!(container.exec("cat /f /proc/1/fd/3").ok(), "new\nnew");
    });
}

#[test]
fn files_and_holes_stay_when_the_tasks_pid_is_killed_on_the_host() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        container.exec("echo kept > /f; truncate -s 100G /f").ok();
        sh(&format!("kill -KILL {}", container.pids().task_pid));
        assert_eq!(container.wait(), 137);
        container.task("rm").ok();
        container.task("start -d --null-io").ok();
        assert_eq!(container.exec("head -1 /f; stat -c '%s %b' /f").ok(), "kept\n107374182400 8");
    });
}

#[test]
fn a_full_upper_with_vast_files_and_deep_directories_comes_back() {
    tidy(|| {
        let container = Runtime::Smolder
            .idle("--annotation smolder.upper.size=1m --annotation smolder.upper.inodes=2400");
        // The two halves are each short enough for a path, and are 2,200 directories deep together.
        let make = "half=$(printf 'd/%.0s' $(seq 1100)); mkdir -p /a/$half /b/$half; echo deep > /b/$half/f
            ln /b/$half/f /link; mv /b /a/$half; mv /etc/group /group
            truncate -s 2048G /large; echo large >> /large
            truncate -s 9223372036854775802 /largest; echo last >> /largest
            mkdir /full; yes > /full/blocks || true; n=0; while true > /full/$n; do n=$((n + 1)); done";
        container.exec(&format!("exec 2>/dev/null; {make}")).ok();
        let describe = "stat -c '%n %s %b %h' /link /large /largest /full/blocks; ls / /etc /full | md5sum
            stat -fc '%a blocks are free' /; dd if=/large bs=4k skip=536870912 2>/dev/null
            dd if=/largest bs=1 skip=9223372036854775802 count=5 2>/dev/null; cat /link";
        let before = container.exec(describe).ok();
        assert!(before.ends_with("0 blocks are free\nlarge\nlast\ndeep"), "{before}");
        container.exec("mkdir /more").fails_with("No space left");

        container.task("kill -s KILL").ok();
        container.wait();
        container.task("rm").ok();
        assert_eq!(on_host(&container, "tail -c 6 large; cat link").ok(), "large\ndeep");
        container.task("start -d --null-io").ok();
        assert_eq!(container.exec(describe).ok(), before);
        // A restore leaves out some of what the overlay had kept for itself, which frees a few inodes.
        container.exec("mkdir $(seq 10)").fails_with("No space left");
    });
}

#[test]
fn a_file_that_the_host_cannot_show_is_listed_there_and_fails_an_archive() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        // The image has `/etc` too, so overlayfs merges two listings.
        let make = "cd /etc; echo first > vast; truncate -s 9223372036854775802 vast; echo last >> vast";
        container.exec(make).ok();
        assert_eq!(on_host(&container, "echo etc/vas*").ok(), "etc/vast");
        on_host(&container, "tar c etc > /dev/null").fails_with("vast: Cannot stat: Operation not supported");
        assert_eq!(container.exec("head -c 5 /etc/vast").ok(), "first");
    });
}

#[test]
fn a_new_mode_or_name_for_the_images_files_takes_no_space_and_is_seen_everywhere() {
    tidy(|| {
        // The upper is smaller than `/bin/busybox`.
        let container = Runtime::Smolder.idle("--annotation smolder.upper.size=1m");
        let describe =
            "md5sum bin/busybox moved/passwd; stat -c '%a %u' bin/busybox; ls moved; test ! -e etc/group";
        container.exec("chmod 751 /bin/busybox; chown 7 /bin/busybox; mv /etc /moved; rm /moved/group").ok();
        let expected = container.exec(&format!("cd /; {describe}")).ok();
        assert!(expected.contains("751 7"), "{expected}");
        let check_host = || {
            assert_eq!(on_host(&container, describe).ok(), expected);
            let diff = container.smolder("diff").ok();
            assert!(diff.contains("/bin/busybox") && diff.contains("/moved/passwd"), "{diff}");
        };
        check_host();
        container.stop();
        check_host();
        container.start_again();
        assert_eq!(container.exec(&format!("cd /; {describe}")).ok(), expected);
        container.exec("echo more >> /moved/passwd; sync").ok();
        let passwd = container.exec("cat /moved/passwd").ok();
        assert_eq!(on_host(&container, "cat moved/passwd").ok(), passwd);
    });
}

#[test]
fn a_file_copied_into_a_paused_task_is_in_its_diff_its_checkpoint_and_its_baked_checkpoint() {
    tidy(|| {
        let _checkpoints = host::with_checkpoints();
        let container = Runtime::Smolder.idle("");
        container.pause();
        // Each command gets a new file, so that none relies on what the command before it did.
        on_host(&container, "echo 1 > copied-1").ok();
        let diff = container.smolder("diff").ok();
        on_host(&container, "echo 2 > copied-2").ok();
        container.checkpoint("plain");
        on_host(&container, "echo 3 > copied-3").ok();
        sh(&format!("smolder bake {} baked", container.id));
        assert_eq!(container.status(), "PAUSED");

        container.resume();
        let contents = || container.exec("cat /copied-* | xargs").ok();
        assert_eq!(contents(), "1 2 3");
        let [plain, baked] = ["plain", "baked"].map(|name| {
            container.roll_back(name).ok();
            contents()
        });
        assert_eq!((diff.contains("/copied-1"), &*plain, &*baked), (true, "1 2", "1 2 3"), "{diff}");
    });
}
