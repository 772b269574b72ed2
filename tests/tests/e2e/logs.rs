//! What the shim writes to containerd's log.

use smolder_tests::host::with_checkpoints;
use smolder_tests::*;

/// The part of containerd's journal that is written after this value is made.
struct Journal {
    cursor: String,
}

impl Journal {
    fn from_now() -> Self {
        Self { cursor: sh("journalctl -n 1 -o cat --show-cursor | sed -n 's/^-- cursor: //p'") }
    }

    fn read(&self) -> String {
        sh(&format!("journalctl -u containerd -o cat --after-cursor '{}'", self.cursor))
    }
}

/// Returns the value of a logfmt field. The value must have no space in it.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

/// Returns the cause of each `event` of the sandbox `id`, and checks the other fields of those lines.
fn causes<'a>(log: &'a str, id: &str, event: &str) -> Vec<&'a str> {
    let mut causes = Vec::new();
    for line in log.lines().filter(|line| field(line, "msg") == Some(event) && field(line, "id") == Some(id))
    {
        assert!(line.starts_with("time=\""), "{line}");
        assert_eq!(field(line, "level"), Some("info"), "{line}");
        assert_eq!(field(line, "namespace"), Some("default"), "{line}");
        assert!(field(line, "duration_ms").is_some_and(|millis| millis.parse::<u64>().is_ok()), "{line}");
        causes.push(field(line, "cause").unwrap_or_else(|| panic!("this line has no cause: {line}")));
    }
    causes
}

#[test]
fn each_lifecycle_event_logs_one_line_and_ordinary_work_logs_no_warning() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let journal = Journal::from_now();
        let container = Runtime::Smolder.idle("--memory-limit 16777216 --annotation smolder.memory=2g");
        let id = &container.id;
        container.smolder("standby").ok();
        container.smolder("wake").ok();
        container.cycle();
        container.checkpoint("base");
        container.roll_back("base").ok();
        assert_eq!(container.exec("exec dd if=/dev/zero of=/dev/null bs=32M count=1").status, 137);
        container.task("rm -f").ok();
        eventually("containerd logs the shim's exit", || journal.read().contains("shim disconnected"));

        let log = journal.read();
        for event in ["create", "start", "standby", "pause", "checkpoint", "rollback", "oom", "save", "exit"]
        {
            assert_eq!(causes(&log, id, event).len(), 1, "expected one line for {event}:\n{log}");
        }
        assert_eq!(causes(&log, id, "standby"), ["request"]);
        // A rollback ends by waking the checkpoint's guest, which may have a line of its own.
        let mut wakes = causes(&log, id, "wake");
        wakes.pop_if(|cause| *cause == "rollback");
        assert_eq!(wakes, ["request", "resume"], "{log}");

        // Some releases of containerd warn of every shim's exit.
        let warnings: Vec<_> = log
            .lines()
            .filter(|line| matches!(field(line, "level"), Some("warn" | "warning" | "error")))
            .filter(|line| !line.contains("cleaning up after shim disconnected"))
            .collect();
        assert!(warnings.is_empty(), "{warnings:#?}");
    });
}
