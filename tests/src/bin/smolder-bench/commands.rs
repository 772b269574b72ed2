//! Whole `ctr` commands, against runc.

use smolder_tests::container::unique;
use smolder_tests::{BUSYBOX, Runtime, sh};

use crate::{Row, medians};

const ROUNDS: usize = 15;
const RUNTIMES: [Runtime; 2] = [Runtime::Runc, Runtime::Smolder];

pub fn measure() -> Vec<Row> {
    let [run] = medians(ROUNDS, |side, _| {
        sh(&format!("{} --rm {BUSYBOX} {} true", RUNTIMES[side].ctr_run(), unique("bench")));
    });
    let containers = RUNTIMES.map(|runtime| runtime.idle(""));
    let [exec, pause, resume] = medians(ROUNDS, |side, step| {
        let id = &containers[side].id;
        let verbs = [
            format!("exec --exec-id {} {id} true", unique("bench")),
            format!("pause {id}"),
            format!("resume {id}"),
        ];
        sh(&format!("ctr task {}", verbs[step]));
    });
    vec![
        Row::Ratio("ctr run --rm ... true", run, Some(2.0)),
        Row::Ratio("ctr task exec ... true", exec, None),
        Row::Ratio("ctr task pause", pause, None),
        Row::Ratio("ctr task resume", resume, None),
    ]
}
