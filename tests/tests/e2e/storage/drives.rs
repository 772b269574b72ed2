//! `smolder drive`: directories that sandboxes share.

use super::*;

#[test]
fn two_sandboxes_write_a_thousand_files_each_while_one_sleeps_and_wakes() {
    test(|| {
        let write = |side: &str| {
            format!(
                "cd /d; n=0; while [ $n -lt 1000 ]; do n=$((n + 1)); echo {side}$n > {side}$n; done; echo done; exec sleep infinity"
            )
        };
        let [first, second] = [("a", ""), ("b", "--user 1000")].map(|(side, user)| {
            Runtime::Smolder.start(&format!("--annotation smolder.drive.data=/d {user}"), &write(side))
        });
        second.pause();
        let files = json("smolder drive ls --json")[0]["path"].as_str().unwrap().to_owned();
        assert!(!std::path::Path::new(&format!("{files}/b1000")).exists(), "it was done before it slept");
        second.resume();
        sh(&format!("smolder standby {0}; smolder wake {0}", second.id));
        [&first, &second].iter().for_each(|container| container.await_log("done"));
        for container in [&first, &second] {
            assert_eq!(
                container.exec("cd /d; echo * | wc -w; cat a1 a1000 b1000").ok(),
                "2000\na1\na1000\nb1000"
            );
        }
        assert_eq!(sh(&format!("cd {files}; cat * | sort | cmp - <(ls | sort) && echo whole")), "whole");
    });
}

#[test]
fn a_drive_is_attached_and_detached_while_a_sandbox_runs_and_does_not_roll_back() {
    test(|| {
        let container = start_repl("");
        container.checkpoint("without");
        for (arguments, message) in [
            ("other /d", "there is no drive other"),
            ("data d", "not an absolute path"),
            ("data /dev", "already mounted"),
        ] {
            on(&container, "drive attach", arguments).fails_with(message);
        }
        on(&container, "drive attach", "Data /mnt/d").ok();
        on(&container, "drive attach", "data /e").fails_with("it already has the drive data");
        eval(&container, "cd /mnt/d; exec 3> note; echo one >&3");
        try_sh("smolder drive rm data").fails_with("the drive data is in use");
        assert_eq!(json("smolder drive ls --json")[0]["sandboxes"][0], container.id);
        container.checkpoint("with");
        let clone = Container::named();
        on(&container, "fork", &clone.id).ok();
        assert_eq!(eval(&clone, "echo two >&3; cat note"), "one\ntwo");
        assert_eq!(eval(&clone_of("with", ""), "ls /mnt/d; cat note 2>/dev/null"), "");

        on(&container, "drive detach", "data").ok();
        let lost = "echo three 2>/dev/null >&3 || echo closed; cat note 2>/dev/null; ls /mnt/d";
        assert_eq!(eval(&container, lost), "closed");
        container.roll_back("with").ok();
        assert_eq!(eval(&container, lost), "closed");
        on(&container, "drive attach", "data /r:ro").ok();
        container.roll_back("without").ok();
        let read = "cat /r/note; touch /r/new 2>&1 || true";
        assert_eq!(eval(&container, read), "one\ntwo\ntouch: /r/new: Read-only file system");
        let running = on(&container, "diff", "").ok();
        container.stop();
        assert_eq!(on(&container, "diff", "").ok(), running, "a drive's mount point is no change");
        container.start_again();
        assert_eq!(container.exec(read).ok(), "one\ntwo\ntouch: /r/new: Read-only file system");
    });
}

#[test]
fn a_failed_detach_leaves_the_drive_attached_and_can_be_repeated() {
    test(|| {
        let _timeout = host::with_short_guest_timeout();
        let container = Runtime::Smolder.idle("--annotation smolder.drive.data=/d");
        container.exec("echo shared > /d/f").ok();
        let detach = || on(&container, "drive detach", "data");
        let users = || json("smolder drive ls --json")[0]["sandboxes"].take();

        container.with_vmm_stopped(detach).fails_with("the guest's answer");
        assert_eq!(users()[0], container.id);
        try_sh("smolder drive rm data").fails_with("the drive data is in use");
        assert_eq!(container.exec("cat /d/f").ok(), "shared");

        detach().ok();
        assert_eq!(users(), serde_json::json!([]));
        container.exec("cat /d/f").fails_with("No such file");
    });
}

#[test]
fn a_drive_holds_no_more_than_its_size_and_keeps_its_space_on_a_full_disk() {
    test(|| {
        try_sh("smolder drive create small --size 1m").fails_with("a drive's size must be from");
        try_sh("smolder drive create vast --size 900g").fails_with("No space left");
        sh("smolder drive create small --size 16M; smolder drive create plain --size unlimited");
        let _drives = Undo("smolder drive rm small plain".into());
        let drives = json("smolder drive ls --json");
        let sizes = [0, 1, 2].map(|index| drives[index]["size_bytes"].as_u64());
        assert_eq!(sizes, [Some(1 << 30), None, Some(16 << 20)]);

        let container = Runtime::Smolder.idle("--annotation smolder.drive.small=/d --user 1000");
        let full = host::fill_disk(0);
        container.exec("ls -A /d | grep . && exit 1; yes | head -c 8000000 > /d/kept; sync /d/kept").ok();
        container.exec("cat /dev/zero > /d/fill").fails_with("No space left");
        drop((full, container));

        let files = drives[2]["path"].as_str().unwrap();
        sh(&format!("umount {files}; systemctl restart smolder-snapshotter"));
        assert_eq!(sh(&format!("cmp <(yes | head -c 8000000) {files}/kept; ls {files}")), "fill\nkept");
        host::await_snapshotter();
    });
}
