//! `smolder top`. It changes no mode of the terminal and never hides the cursor, so there is nothing to restore,
//! whichever signal ends it.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use smolder_config::Span;
use smolder_node::sandbox::Sandbox;
use smolder_node::{Key, Namespace};
use unicode_truncate::UnicodeTruncateStr;

use super::sandboxes::Scope;
use super::show;
use crate::output::Output;
use crate::table;

const CURSOR_HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";

#[derive(Args)]
pub struct TopOptions {
    /// Wait this long between samples
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_interval)]
    interval: Duration,
    /// End after this many samples
    #[arg(short, long, value_name = "N")]
    iterations: Option<NonZeroU64>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    sandbox: Sandbox,
    cpu_percent: Option<f64>,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let Span(interval) = text.parse()?;
    if interval.is_zero() { Err("it must be more than zero".to_owned()) } else { Ok(interval) }
}

pub async fn run(
    namespace: &Namespace<'_>,
    scope: &Scope,
    options: &TopOptions,
    output: Output,
) -> Result<()> {
    let mut previous: BTreeMap<Key, Sandbox> = BTreeMap::new();
    for sample in 0..options.iterations.map_or(u64::MAX, NonZeroU64::get) {
        if sample > 0 {
            tokio::time::sleep(options.interval).await;
        }
        let row = |sandbox: Sandbox| {
            let cpu_percent = previous.get(&sandbox.key).and_then(|before| cpu_percent(before, &sandbox));
            Row { sandbox, cpu_percent }
        };
        let mut rows: Vec<_> =
            scope.list(namespace, smolder_node::Freshness::Current).await?.into_iter().map(row).collect();
        // The busiest come first, because a terminal shows only as many rows as fit.
        rows.sort_by(|a, b| b.cpu_percent.unwrap_or(0.0).total_cmp(&a.cpu_percent.unwrap_or(0.0)));
        output.render(&rows, || render(&rows, scope.all_namespaces, sample == 0))?;
        previous = rows.into_iter().map(|row| (row.sandbox.key.clone(), row.sandbox)).collect();
    }
    Ok(())
}

/// Returns the CPU use between two samples, in percent of one CPU. A counter that went back belongs to a new task,
/// and gives no figure yet.
fn cpu_percent(before: &Sandbox, now: &Sandbox) -> Option<f64> {
    let used = Duration::from_micros(now.stats.cpu_micros?.checked_sub(before.stats.cpu_micros?)?);
    Some(100.0 * used.div_duration_f64(now.observed_at - before.observed_at))
}

/// Returns one sample as a frame for a terminal, or else as a table that a blank line parts from the last one.
fn render(rows: &[Row], show_namespaces: bool, is_first: bool) -> Result<String> {
    let cells = rows.iter().map(|Row { sandbox, cpu_percent }| {
        let cpu = cpu_percent.map(|percent| format!("{percent:.1}"));
        (
            sandbox,
            [cpu, sandbox.stats.host_memory_bytes.map(table::bytes), sandbox.stats.awake_reason.clone()],
        )
    });
    let table = show::list_with_columns(show_namespaces, ["CPU%", "HOST MEMORY", "KEPT AWAKE BY"], cells)?;
    if !io::stdout().is_terminal() {
        return Ok(if is_first { table } else { format!("\n{table}") });
    }
    // The size is read each time, since the window may be resized. A serial line reports a size of zero.
    let size =
        rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    let (height, width) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    Ok(frame(&table, height.into(), width.into()))
}

/// Cuts a table to the terminal's size, and adds the escape sequences that draw it over the last frame.
///
/// Nothing may scroll or wrap, so the last row is left to the cursor. Each line is erased only as it is redrawn,
/// because clearing the screen flickers.
fn frame(table: &str, height: usize, width: usize) -> String {
    let mut lines: Vec<_> = table.lines().map(str::to_owned).collect();
    if lines.len() >= height {
        let hidden = lines.drain(height.saturating_sub(2)..).count();
        lines.push(format!("and {hidden} more"));
    }
    let lines = lines.iter().map(|line| format!("{ERASE_LINE}{}\n", line.unicode_truncate(width).0));
    format!("{CURSOR_HOME}{}{ERASE_BELOW}", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::example;

    #[test]
    fn cpu_is_the_share_of_the_time_between_two_samples() {
        let before = example::sandbox("a", "");
        let mut now = Sandbox { observed_at: before.observed_at + Duration::from_secs(2), ..before.clone() };
        now.stats.cpu_micros = Some(3_500_000);
        assert_eq!(cpu_percent(&before, &now), Some(50.0));
        now.stats.cpu_micros = Some(1);
        assert_eq!(cpu_percent(&before, &now), None);
    }

    #[test]
    fn a_frame_fits_its_terminal() {
        let drawn = frame("0123456789abc\na\nb\nc\n", 4, 10);
        assert_eq!(drawn, "\x1b[H\x1b[K0123456789\n\x1b[Ka\n\x1b[Kand 2 more\n\x1b[J");
    }
}
