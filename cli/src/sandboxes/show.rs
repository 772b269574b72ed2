//! Sandboxes as text for people. Every cell is escaped in `layout`, so no caller can forget to.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use bytesize::ByteSize;
use tabwriter::TabWriter;

use super::sandbox::{Attachment, Sandbox};
use crate::output::escape_line;

/// `None` is a value that is not known.
pub type Cell = Option<String>;

pub fn list(sandboxes: &[Sandbox], namespaces: bool) -> Result<String> {
    table(namespaces, [], sandboxes.iter().map(|sandbox| (sandbox, [])))
}

/// The columns of `ls`, with `extra` ones after the state.
pub fn table<'a, const N: usize>(
    namespaces: bool,
    extra: [&str; N],
    rows: impl Iterator<Item = (&'a Sandbox, [Cell; N])>,
) -> Result<String> {
    let titles =
        [&["NAMESPACE", "ID", "NAME", "STATE"][..], &extra, &["MEMORY", "UPPER", "SNAPSHOT", "LAST WAKE"]];
    let mut lines = vec![titles.concat().into_iter().map(|title| Some(title.to_owned())).collect()];
    for (Sandbox { key, name, state, figures, .. }, extra) in rows {
        let who = [Some(key.namespace.as_str()), Some(key.short_id()), name.as_deref(), Some(state.word())];
        let rest = [
            figures.memory_bytes.map(bytes),
            fraction(figures.upper_bytes, figures.upper_limit_bytes, bytes),
            figures.snapshot_bytes.map(bytes),
            figures.last_wake.as_ref().map(|wake| micros(wake.total_micros)),
        ];
        lines.push([&who.map(|text| text.map(str::to_owned))[..], &extra, &rest].concat());
    }
    layout(lines.iter().map(|line: &Vec<Cell>| &line[usize::from(!namespaces)..]))
}

pub fn details(Sandbox { key, name, state, figures, silence, .. }: &Sandbox) -> Result<String> {
    let count = |count: u64| count.to_string();
    let span = |millis| humantime::format_duration(Duration::from_millis(millis)).to_string();
    let why = silence.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
    let attachment =
        |it: &Attachment| format!("{} on {}{}", it.name, it.path, if it.readonly { " (ro)" } else { "" });
    let wake = figures.last_wake.as_ref();
    let fields = [
        ("Namespace", Some(key.namespace.as_str().to_owned())),
        ("ID", Some(key.id.as_str().to_owned())),
        ("Name", name.clone()),
        ("State", Some(format!("{}{why}", state.word()))),
        ("PID", figures.pid.map(u64::from).map(count)),
        ("vCPUs", figures.cpus.map(u64::from).map(count)),
        ("Guest memory", figures.guest_memory_bytes.map(bytes)),
        ("Memory", figures.memory_bytes.map(bytes)),
        ("Host memory", figures.host_memory_bytes.map(bytes)),
        ("CPU time", figures.cpu_micros.map(micros)),
        ("Upper", fraction(figures.upper_bytes, figures.upper_limit_bytes, bytes)),
        ("Upper inodes", fraction(figures.upper_inodes, figures.upper_limit_inodes, count)),
        ("Upper on", figures.upper.map(str::to_owned)),
        ("Swap", figures.swap_bytes.filter(|&swap| swap > 0).map(bytes)),
        ("Peak scratch", figures.peak_scratch_bytes.map(bytes)),
        ("Peak process", figures.peak_process_bytes.map(bytes)),
        ("Suggested", figures.suggested_memory_bytes.map(|size| format!("smolder.memory={}m", size >> 20))),
        ("Volumes", joined(figures.volumes.iter().flatten().map(attachment))),
        ("Drives", joined(figures.drives.iter().flatten().map(attachment))),
        ("Staged", joined(figures.staged.iter().flatten().cloned())),
        (
            "Gates",
            joined(figures.gates.iter().flatten().map(|gate| format!("{} {}", gate.path, gate.access))),
        ),
        ("Snapshot", figures.snapshot_bytes.map(bytes)),
        ("Standby after", figures.standby_after_millis.map(span)),
        ("Deadline", figures.deadline_unix_millis.map(date)),
        ("Checkpoint", figures.checkpoint.clone()),
        ("Sleeps", figures.sleeps.map(count)),
        ("Wakes", figures.wakes.map(count)),
        ("Failure", figures.failure.clone()),
        (
            "Last wake",
            wake.map(|wake| {
                format!("{} at {} ({})", micros(wake.total_micros), date(wake.at_unix_millis), wake.cause)
            }),
        ),
    ];
    let phases = wake.iter().flat_map(|wake| &wake.phases);
    let phases = phases.map(|phase| [Some(format!("  {}", phase.name)), Some(micros(phase.micros))]);
    layout(fields.into_iter().map(|(title, value)| [Some(title.to_owned()), value]).chain(phases))
}

fn joined(parts: impl Iterator<Item = String>) -> Cell {
    parts.reduce(|all, part| format!("{all}, {part}"))
}

/// With a row of titles.
pub fn titled<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Result<String> {
    layout([titles.map(|title| Some(title.to_owned()))].into_iter().chain(rows))
}

pub fn layout(lines: impl Iterator<Item = impl AsRef<[Cell]>>) -> Result<String> {
    let mut writer = TabWriter::new(Vec::new()).padding(3);
    for line in lines {
        let cells: Vec<_> =
            line.as_ref().iter().map(|cell| escape_line(cell.as_deref().unwrap_or("-"))).collect();
        writeln!(writer, "{}", cells.join("\t"))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

pub fn bytes(count: u64) -> String {
    ByteSize(count).display().iec().to_string()
}

fn micros(count: u64) -> String {
    format!("{:.1?}", Duration::from_micros(count))
}

fn fraction(used: Option<u64>, limit: Option<u64>, unit: impl Fn(u64) -> String) -> Cell {
    Some(format!("{} / {}", unit(used?), unit(limit?)))
}

pub fn date(unix_millis: u64) -> String {
    // A long enough TTL ends in a year that RFC 3339 cannot write, and `to_string` would panic.
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_millis));
    let mut text = String::new();
    write!(text, "{time}").map_or_else(|_| "after the year 9999".to_owned(), |()| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_break_the_table() {
        assert_eq!(
            list(&[Sandbox::example("a", "x\ny\t")], false).unwrap(),
            "ID   NAME     STATE     MEMORY    UPPER           SNAPSHOT   LAST WAKE\n\
             a    x\\ny\\t   standby   3.0 MiB   0 B / 1.0 GiB   -          2.0ms\n"
        );
    }

    #[test]
    fn details_end_with_the_phases_whatever_the_deadline() {
        let mut sandbox = Sandbox::example("a", "web");
        sandbox.figures.deadline_unix_millis = Some(u64::MAX);
        let text = details(&sandbox).unwrap();
        let wake = "2.0ms at 1970-01-01T00:00:00Z (packet)\n  load          1.5ms\n  agent         500.0µs\n";
        assert!(text.contains("after the year 9999") && text.ends_with(wake), "{text}");
    }
}
