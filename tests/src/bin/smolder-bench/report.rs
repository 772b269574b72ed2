//! Formats results as a table and as a chart.

use std::fmt::Write;

use crate::figure::{Comparison, Figure, Machine, Seconds};

/// Formats one result, after a heading if the result begins a table.
pub fn line(figure: &Figure, previous: Option<&Figure>) -> String {
    let mut text = String::new();
    if previous.is_none_or(|previous| previous.machine != figure.machine) {
        text += &format!("\n{}.\n", figure.machine.caption());
    }
    if previous.is_none_or(|previous| previous.table != figure.table) {
        let columns = figure.times.as_ref().map(|Comparison { against, .. }| {
            format!("{against:>9} {:>9} {:>9} {:>9} {:>7}", "p95", "Smolder", "p95", "ratio")
        });
        text += &format!("\n{:<48} {:47}  target\n", figure.table, columns.unwrap_or_default());
    }
    let side = |Seconds { median, p95 }: &Seconds| format!("{median:>8.3}s {p95:>8.3}s");
    let times =
        figure.times.as_ref().map(|times| format!("{} {}", side(&times.baseline), side(&times.smolder)));
    let verdict =
        figure.target.map(|max| format!("{max:.2}, {}", if figure.is_met { "met" } else { "MISSED" }));
    let Figure { name, value, .. } = figure;
    text + &format!(
        "{name:<48} {:39} {value:>7.2}  {}",
        times.unwrap_or_default(),
        verdict.unwrap_or_default()
    )
}

/// The height of one row of the chart, in pixels.
const ROW_HEIGHT: usize = 26;
/// The x coordinate at which the bars begin.
const BAR_X: f64 = 380.0;
/// The width of a bar whose ratio is 1.
const UNIT_WIDTH: f64 = 130.0;
/// The ratio at which a bar is cut off.
const MAX_RATIO: f64 = 2.5;

/// Draws an SVG with a bar for each ratio that has a target. Times are shown only if they are from hardware.
pub fn chart(figures: &[Figure]) -> String {
    let mut body = String::new();
    let mut y = 2 * ROW_HEIGHT;
    let mut machine = None;
    for figure in figures {
        let (Some(times), Some(target)) = (&figure.times, figure.target) else { continue };
        if machine.replace(figure.machine) != Some(figure.machine) {
            let _ = writeln!(
                body,
                r#"<text x="12" y="{y}" font-weight="bold">{}</text>"#,
                figure.machine.caption()
            );
            y += ROW_HEIGHT;
        }
        let [length, mark] = [figure.value, target].map(|ratio| ratio.min(MAX_RATIO) * UNIT_WIDTH);
        let mut label = format!("{:.2}{}", figure.value, if figure.is_met { "" } else { ", missed" });
        if figure.machine == Machine::Hardware {
            label += &format!(" ({:.0} ms)", times.smolder.median * 1000.0);
        }
        let mut name = figure.name.replace('&', "&amp;").replace('<', "&lt;");
        if !name.contains("against") {
            name += &format!(", against {}", times.against);
        }
        let colour = if figure.is_met { "#2f7fb8" } else { "#d9822b" };
        let top = y - 13;
        let _ = writeln!(
            body,
            r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>
<rect x="{BAR_X}" y="{top}" width="{length:.0}" height="17" fill="{colour}"/>
<rect x="{:.0}" y="{}" width="2" height="23"/>
<text x="{:.0}" y="{y}">{label}</text>"#,
            BAR_X - 10.0,
            BAR_X + mark - 1.0,
            top - 3,
            BAR_X + length.max(mark) + 8.0,
        );
        y += ROW_HEIGHT;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="840" height="{y}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22">Smolder's median time as a multiple of the baseline's. Shorter is faster; the black mark is the target.</text>
{body}</svg>
"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figure::Row;
    use crate::timing::Times;

    fn figure(machine: Machine, target: f64) -> Figure {
        let times = [vec![2.0, 1.0, 9.0], vec![3.0, 4.0, 0.5]].map(Times::new);
        Figure::new(machine, "commands", "runc", Row::Ratio("a < b", times, Some(target)))
    }

    #[test]
    fn a_line_has_both_sides_and_says_what_they_ran_on() {
        let missed = figure(Machine::Emulator, 1.25);
        let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(
            words(line(&missed, Some(&missed))),
            "a < b 2.000s 9.000s 3.000s 4.000s 1.50 1.25, MISSED"
        );
        assert!(line(&missed, None).contains("emulated"));
        assert!(figure(Machine::Emulator, 1.5).is_met);
    }

    #[test]
    fn only_a_chart_from_hardware_has_times() {
        let [emulated, nested, real] =
            [Machine::Emulator, Machine::Virtual, Machine::Hardware].map(|on| chart(&[figure(on, 2.0)]));
        assert!(real.contains("1.50 (3000 ms)") && real.contains("a &lt; b"), "{real}");
        assert!(!emulated.contains("ms)") && !nested.contains("ms)"));
    }
}
