//! `smolder top`. It changes no mode of the terminal and never hides its cursor, so there is nothing
//! to restore, whichever signal ends it.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use smolder_config::Span;
use unicode_truncate::UnicodeTruncateStr;

use super::key::{Component, Key};
use super::node::Node;
use super::sandbox::Sandbox;
use super::show;
use crate::output;

const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";

#[derive(Args)]
pub struct Pace {
    /// The time between samples
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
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

fn interval(text: &str) -> Result<Duration, String> {
    let Span(interval) = text.parse()?;
    if interval.is_zero() { Err("it must be more than zero".to_owned()) } else { Ok(interval) }
}

pub async fn run(node: &Node, only: Option<&Component>, pace: &Pace, json: bool) -> Result<()> {
    let mut previous: BTreeMap<Key, Sandbox> = BTreeMap::new();
    for sample in 0..pace.iterations.map_or(u64::MAX, NonZeroU64::get) {
        if sample > 0 {
            tokio::time::sleep(pace.interval).await;
        }
        let row = |sandbox: Sandbox| {
            let cpu_percent = previous.get(&sandbox.key).and_then(|before| cpu_percent(before, &sandbox));
            Row { sandbox, cpu_percent }
        };
        let mut rows: Vec<_> = node.list(only).await?.into_iter().map(row).collect();
        // A terminal shows only the first rows.
        rows.sort_by(|a, b| b.cpu_percent.unwrap_or(0.0).total_cmp(&a.cpu_percent.unwrap_or(0.0)));
        if json { output::print_json(&rows) } else { draw(&rows, only.is_none(), sample == 0) }?;
        previous = rows.into_iter().map(|row| (row.sandbox.key.clone(), row.sandbox)).collect();
    }
    Ok(())
}

/// Of one CPU. A counter that went back is a new task's, and tells nothing yet.
fn cpu_percent(before: &Sandbox, now: &Sandbox) -> Option<f64> {
    let used = Duration::from_micros(now.figures.cpu_micros?.checked_sub(before.figures.cpu_micros?)?);
    Some(100.0 * used.div_duration_f64(now.seen - before.seen))
}

fn draw(rows: &[Row], namespaces: bool, first: bool) -> Result<()> {
    let cells = rows.iter().map(|Row { sandbox, cpu_percent }| {
        let cpu = cpu_percent.map(|percent| format!("{percent:.1}"));
        (sandbox, [cpu, sandbox.figures.host_memory_bytes.map(show::bytes)])
    });
    let table = show::table(namespaces, ["CPU%", "HOST MEMORY"], cells)?;
    if !io::stdout().is_terminal() {
        return output::print(&format!("{}{table}", if first { "" } else { "\n" }));
    }
    // Asked each time, as the window may be resized. A serial line says that it has no size.
    let size =
        rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    let (height, width) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    output::print(&frame(&table, height.into(), width.into()))
}

/// Nothing may scroll or wrap, so the last row is left to the cursor. Each line is erased only as it
/// is redrawn, because clearing the screen flickers.
fn frame(table: &str, height: usize, width: usize) -> String {
    let mut lines: Vec<_> = table.lines().map(str::to_owned).collect();
    if lines.len() >= height {
        let hidden = lines.drain(height.saturating_sub(2)..).count();
        lines.push(format!("and {hidden} more"));
    }
    let lines = lines.iter().map(|line| format!("{ERASE_LINE}{}\n", line.unicode_truncate(width).0));
    format!("{HOME}{}{ERASE_BELOW}", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_is_the_share_of_the_time_between_two_samples() {
        let before = Sandbox::example("a", "");
        let mut now = Sandbox { seen: before.seen + Duration::from_secs(2), ..before.clone() };
        now.figures.cpu_micros = Some(3_500_000);
        assert_eq!(cpu_percent(&before, &now), Some(50.0));
        now.figures.cpu_micros = Some(1);
        assert_eq!(cpu_percent(&before, &now), None);
    }

    #[test]
    fn a_frame_fits_its_terminal() {
        let drawn = frame("0123456789abc\na\nb\nc\n", 4, 10);
        assert_eq!(drawn, "\x1b[H\x1b[K0123456789\n\x1b[Ka\n\x1b[Kand 2 more\n\x1b[J");
    }
}
