//! A full upper or tmpfs, a guest that is out of memory, and the ways to get more of both.

use super::*;

const SMALL: &str = "--annotation smolder.memory=256m";
const NO_SPILL: &str = "--annotation smolder.upper.memory=100%";
const MIB: u64 = 1 << 20;

/// Returns a script that holds `mib` MiB of memory for a second.
fn hold_memory(mib: u32) -> String {
    format!("dd if=/dev/zero bs={mib}M count=1 2>/dev/null | (sleep 1; cat > /dev/null)")
}

#[test]
fn what_is_full_says_so_and_the_sandbox_goes_on() {
    test(|| {
        let tmp = "--mount type=tmpfs,src=tmpfs,dst=/tmp,options=mode=1777";
        let container = start_repl(&format!("{SMALL} {NO_SPILL} --annotation smolder.upper.size=16m {tmp}"));
        assert!(eval(&container, "grep /dev/shm /proc/mounts").contains("nosuid,nodev,noexec"));
        let fill = "for d in /var /tmp /dev/shm; do cat /dev/zero 2>&1 > $d/bytes; done";
        assert_eq!(eval(&container, fill).matches("No space left").count(), 3);
        let fill = "for d in /var /tmp /dev/shm; do rm $d/bytes; mkdir $d/n; (cd $d/n; seq 16500 | xargs touch 2>&1 | tail -1; df -i . | grep -o 100%); rm -r $d/n; done";
        let filled = eval(&container, fill);
        assert_eq!(
            [filled.matches("No space left").count(), filled.matches("100%").count()],
            [3, 3],
            "{filled}"
        );
        assert_eq!(container.log(), "");

        let write = "head -c 30000000 /dev/zero > /big && echo fits";
        on(&container, "resize", "--upper 200m").fails_with("has room for 192 MiB of both");
        on(&container, "resize", "--upper 32MB").ok();
        assert_eq!(eval(&container, write), "fits");
        on(&container, "resize", "--upper 8m").fails_with("its files would not fit");
        container.stop();
        container.start_again();
        assert_eq!(
            (container.exec("wc -c < /big").ok(), container.field("upper_limit_bytes")),
            ("30000000".into(), (32 * MIB).into())
        );
        let excessive =
            Runtime::Smolder.run(&format!("{SMALL} {NO_SPILL} --annotation smolder.upper.size=100%"), "true");
        assert!(
            excessive.status == 0 && excessive.stderr.contains("warning: the upper may take 256 MiB"),
            "{excessive:?}"
        );
    });
}

#[test]
fn a_guest_out_of_memory_kills_the_offender_and_swap_gives_more() {
    test(|| {
        let container = Runtime::Smolder.idle(SMALL);
        let hungry = "dd if=/dev/zero of=/dev/null bs=220M count=1 2>/dev/null";
        container.exec(&format!("head -c 21000000 /dev/zero > /f; {}; rm /f", hold_memory(60))).ok();
        let [scratch, processes, suggested] =
            ["peak_scratch_bytes", "peak_process_bytes", "suggested_memory_bytes"]
                .map(|name| container.field(name).as_u64().unwrap() / MIB);
        assert!(
            (20..24).contains(&scratch) && (60..70).contains(&processes) && suggested == 256,
            "{scratch} {processes} {suggested}"
        );
        assert_eq!(container.exec(hungry).status, 137);
        assert_eq!(container.exec("echo alive").ok(), "alive");

        let swapping = Runtime::Smolder.idle(&format!("{SMALL} --annotation smolder.swap=100%"));
        swapping.cycle();
        assert_eq!(swapping.exec(hungry).status, 0);

        // The memory of a tmpfs belongs to no process, so the OOM killer ends them all. The guest agent still
        // saves the files.
        let flags = format!(
            "{SMALL} --annotation smolder.upper.size=16m --mount type=tmpfs,src=tmpfs,dst=/tmp,options=size=1g"
        );
        let filler = Runtime::Smolder.start(&flags, "echo kept > /f; exec cat /dev/zero > /tmp/f");
        assert_eq!(filler.wait(), 137);
        assert!(on(&filler, "diff", "--patch").ok().ends_with("+kept"));
    });
}

#[test]
fn an_upper_on_disk_holds_more_than_memory_and_does_all_that_a_tmpfs_does() {
    test(|| {
        let flags = "--annotation smolder.memory=128m --annotation smolder.upper=disk";
        let container = start_repl(&format!("{flags} --annotation smolder.upper.size=64m"));
        assert!(eval(&container, "fallocate -l 150M /big").contains("No space left"));
        on(&container, "resize", "--upper 32m").fails_with("never shrinks");
        on(&container, "resize", "--upper 256m").ok();
        assert_eq!(
            eval(
                &container,
                "dd if=/dev/zero of=/big bs=1M count=140 2>/dev/null && echo one > /f; stat -c %s /big"
            ),
            (140 * MIB).to_string()
        );
        assert!(container.snapshot_bytes() < 40 * MIB);
        eval(&container, "rm /big /etc/group");
        container.checkpoint("one");
        let clone = Container::named();
        on(&container, "fork", &clone.id).ok();
        assert_eq!(eval(&clone, "cat /f; echo clone > /f"), "one");
        assert_eq!(eval(&container, "cat /f; echo two > /f"), "one");
        container.roll_back("one").ok();
        assert_eq!([eval(&container, "cat /f"), eval(&clone, "cat /f")], ["one", "clone"]);
        Runtime::Smolder.run("--annotation smolder.from=one", "true").fails_with("its upper on disk");
    });
}

#[test]
fn an_upper_on_disk_keeps_synced_files_through_a_crash_and_all_files_through_a_stop() {
    test(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.upper=disk");
        container.exec("echo synced | dd of=/synced conv=fsync; rm /etc/group; sync").ok();
        container.crash();
        crate::upper::on_host(&container, "true").fails_with("mount");
        container.start_again();
        assert_eq!(
            container.exec("cat /synced; test ! -e /etc/group && echo unsynced > /unsynced").ok(),
            "synced"
        );
        let digest = container.exec("head -c 5000000 /dev/urandom | tee /large | md5sum").ok();
        let journal = container.journal();
        container.stop();
        assert_eq!(crate::upper::on_host(&container, "md5sum < large; test ! -e etc/group").ok(), digest);
        let index_bytes = journal.with_extension("index").metadata().unwrap().len();
        assert!(!journal.exists() && index_bytes < 100_000, "the stop has copied the files out");
        container.start_again();
        assert_eq!(container.exec("cat /synced /unsynced").ok(), "synced\nunsynced");
        on(&container, "reset", "").ok();
        container.crash();
        container.start_again();
        container.exec("test ! -e /synced && test -e /etc/group").ok();
    });
}
