//! Twenty restores at once, against twenty in turn.

use smolder_tests::host::with_checkpoints;
use smolder_tests::{Container, Runtime, sh};

use crate::{Row, collect_times, seconds};

const ROUNDS: usize = 3;
const COUNT: usize = 20;

/// Calls `work` for each item: one after another for side 0, and all at once for side 1. Returns the seconds that it took.
fn time_all<T: Sync>(side: usize, items: &[T], work: impl Fn(&T) + Sync) -> f64 {
    let work = &work;
    seconds(|| match side {
        0 => items.iter().for_each(work),
        _ => std::thread::scope(|scope| items.iter().for_each(|item| drop(scope.spawn(move || work(item))))),
    })
}

pub fn measure() -> Vec<Row> {
    let _checkpoints = with_checkpoints();
    let containers = [(); COUNT].map(|()| Runtime::Smolder.idle(""));
    let [wakes] = collect_times(ROUNDS, |side, _| {
        for container in &containers {
            container.smolder("standby").ok();
            container.await_snapshot();
        }
        time_all(side, &containers, |container| drop(container.exec("true").ok()))
    });
    containers[0].checkpoint("crowd");
    drop(containers);
    let [clones] = collect_times(ROUNDS, |side, _| {
        let clones = [(); COUNT].map(|()| Container::named());
        let run = format!(
            "{} -d --annotation smolder.from=crowd {}",
            Runtime::Smolder.ctr_run(),
            smolder_tests::BUSYBOX
        );
        time_all(side, &clones, |clone| drop(sh(&format!("{run} {} true", clone.id))))
    });
    vec![Row::Ratio("20 wakes by an exec", wakes, Some(1.0)), Row::Ratio("20 clones", clones, Some(1.0))]
}
