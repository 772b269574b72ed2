//! Shows sandboxes as text for people.

use std::time::Duration;

use anyhow::Result;
use smolder_node::sandbox::{Attachment, Sandbox, Wake};

use crate::table::{Cell, bytes, date, layout};

/// Returns the table of `ls`. It has the column `UNAPPLIED` if any sandbox has a staged directory.
pub fn list(sandboxes: &[Sandbox], show_namespaces: bool) -> Result<String> {
    if sandboxes.iter().any(Sandbox::has_staged_dirs) {
        let rows = sandboxes.iter().map(|sandbox| (sandbox, [unapplied(sandbox)]));
        return list_with_columns(show_namespaces, ["UNAPPLIED"], rows);
    }
    list_with_columns(show_namespaces, [], sandboxes.iter().map(|sandbox| (sandbox, [])))
}

/// Returns the number of unapplied changes, or a question mark if the sandbox's changes could not be read.
fn unapplied(sandbox: &Sandbox) -> Cell {
    sandbox.has_staged_dirs().then(|| sandbox.stats.unapplied.map_or("?".into(), |count| count.to_string()))
}

/// Returns the table of `ls`, with extra columns after the state.
pub fn list_with_columns<'a, const N: usize>(
    show_namespaces: bool,
    extra_titles: [&str; N],
    sandboxes: impl Iterator<Item = (&'a Sandbox, [Cell; N])>,
) -> Result<String> {
    let titles = [
        &["NAMESPACE", "ID", "NAME", "STATE"][..],
        &extra_titles,
        &["MEMORY", "UPPER", "SNAPSHOT", "LAST WAKE"],
    ];
    let mut rows: Vec<Vec<Cell>> =
        vec![titles.concat().into_iter().map(|title| Some(title.into())).collect()];
    for (Sandbox { key, name, state, stats, .. }, extra_cells) in sandboxes {
        let mut row = vec![
            Some(key.namespace.as_str().into()),
            Some(key.short_id().into()),
            name.clone(),
            Some(state.name().into()),
        ];
        row.extend(extra_cells);
        row.extend([
            stats.memory_bytes.map(bytes),
            fraction(stats.upper_bytes, stats.upper_limit_bytes, bytes),
            stats.snapshot_bytes.map(bytes),
            stats.last_wake.as_ref().map(|wake| micros(wake.total_micros)),
        ]);
        rows.push(row);
    }
    let first_column = if show_namespaces { 0 } else { 1 };
    layout(rows.iter().map(|row| &row[first_column..]))
}

/// Returns the text of `inspect`: one field to a line, and then the phases of the last wake.
pub fn details(Sandbox { key, name, state, stats, unreachable_reason, .. }: &Sandbox) -> Result<String> {
    let count = |count: u64| count.to_string();
    let duration = |millis| humantime::format_duration(Duration::from_millis(millis)).to_string();
    let reason = unreachable_reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let wake = stats.last_wake.as_ref();
    let fields = [
        ("Namespace", Some(key.namespace.as_str().to_owned())),
        ("ID", Some(key.id.as_str().to_owned())),
        ("Name", name.clone()),
        ("State", Some(format!("{}{reason}", state.name()))),
        ("PID", stats.pid.map(u64::from).map(count)),
        ("vCPUs", stats.cpus.map(u64::from).map(count)),
        ("Guest memory", stats.guest_memory_bytes.map(bytes)),
        ("Can grow to", stats.guest_memory_max_bytes.map(bytes)),
        ("Memory", stats.memory_bytes.map(bytes)),
        ("Host memory", stats.host_memory_bytes.map(bytes)),
        ("CPU time", stats.cpu_micros.map(micros)),
        ("Upper", fraction(stats.upper_bytes, stats.upper_limit_bytes, bytes)),
        ("Upper inodes", fraction(stats.upper_inodes, stats.upper_limit_inodes, count)),
        ("Upper on", stats.upper.map(str::to_owned)),
        ("Upper memory", stats.upper_memory_bytes.map(bytes)),
        ("Spilled", stats.spill_bytes.filter(|&spilled| spilled > 0).map(bytes)),
        ("Upper sync", stats.upper_sync_millis.map(duration)),
        ("Files as of", stats.files_as_of_unix_millis.map(date)),
        ("Swap", stats.swap_bytes.filter(|&swap| swap > 0).map(bytes)),
        ("Peak scratch", stats.peak_scratch_bytes.map(bytes)),
        ("Peak process", stats.peak_process_bytes.map(bytes)),
        ("Suggested", stats.suggested_memory_bytes.map(|size| format!("smolder.memory={}m", size >> 20))),
        ("Volumes", comma_separated(stats.volumes.iter().flatten().map(attachment))),
        ("Drives", comma_separated(stats.drives.iter().flatten().map(attachment))),
        ("Staged", comma_separated(stats.staged.iter().flatten().cloned())),
        ("Unapplied", stats.unapplied.map(count)),
        (
            "Gates",
            comma_separated(
                stats.gates.iter().flatten().map(|gate| format!("{} {}", gate.path, gate.access)),
            ),
        ),
        ("Snapshot", stats.snapshot_bytes.map(bytes)),
        ("Standby after", stats.standby_after_millis.map(duration)),
        ("Kept awake by", stats.awake_reason.clone()),
        ("Deadline", stats.deadline_unix_millis.map(date)),
        ("Checkpoint", stats.checkpoint.clone()),
        ("Sleeps", stats.sleeps.map(count)),
        ("Wakes", stats.wakes.map(count)),
        ("Failure", stats.failure.clone()),
        ("Last wake", wake.map(wake_summary)),
    ];
    let phases = wake.iter().flat_map(|wake| &wake.phases);
    let phases = phases.map(|phase| [Some(format!("  {}", phase.name)), Some(micros(phase.micros))]);
    layout(fields.into_iter().map(|(title, value)| [Some(title.to_owned()), value]).chain(phases))
}

fn comma_separated(parts: impl Iterator<Item = String>) -> Cell {
    parts.reduce(|all, part| format!("{all}, {part}"))
}

fn attachment(attachment: &Attachment) -> String {
    format!("{} on {}{}", attachment.name, attachment.path, if attachment.readonly { " (ro)" } else { "" })
}

fn wake_summary(wake: &Wake) -> String {
    format!("{} at {} ({})", micros(wake.total_micros), date(wake.at_unix_millis), wake.cause)
}

fn micros(count: u64) -> String {
    format!("{:.1?}", Duration::from_micros(count))
}

fn fraction(used: Option<u64>, limit: Option<u64>, unit: impl Fn(u64) -> String) -> Cell {
    Some(format!("{} / {}", unit(used?), unit(limit?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::example;

    #[test]
    fn a_name_cannot_break_the_table() {
        assert_eq!(
            list(&[example::sandbox("a", "x\ny\t")], false).unwrap(),
            "ID   NAME     STATE     MEMORY    UPPER           SNAPSHOT   LAST WAKE\n\
             a    x\\ny\\t   standby   3.0 MiB   0 B / 1.0 GiB   -          2.0ms\n"
        );
    }

    #[test]
    fn a_staged_directory_adds_the_column_of_unapplied_changes() {
        let mut sandboxes = ["a", "b", "c"].map(|id| example::sandbox(id, id));
        sandboxes[0].stats.unapplied = Some(7);
        sandboxes[..2].iter_mut().for_each(|sandbox| sandbox.stats.staged = Some(vec!["/src".into()]));
        let table = list(&sandboxes, false).unwrap();
        let column: Vec<_> = table.lines().map(|line| line.split_whitespace().nth(3).unwrap()).collect();
        assert_eq!(column, ["UNAPPLIED", "7", "?", "-"]);
    }

    #[test]
    fn details_end_with_the_phases_whatever_the_deadline() {
        let mut sandbox = example::sandbox("a", "web");
        sandbox.stats.deadline_unix_millis = Some(u64::MAX);
        let text = details(&sandbox).unwrap();
        let wake = "2.0ms at 1970-01-01T00:00:00Z (packet)\n  load          1.5ms\n  agent         500.0µs\n";
        assert!(text.contains("after the year 9999") && text.ends_with(wake), "{text}");
    }
}
