//! Whole `ctr` commands, against runc and against a small image.

use smolder_tests::container::unique;
use smolder_tests::image::{busybox_of_127_layers, large_busybox};
use smolder_tests::{BUSYBOX, Runtime, sh};

use crate::{Row, collect_times, seconds, time_steps};

const ROUNDS: usize = 21;
const RUNTIMES: [Runtime; 2] = [Runtime::Runc, Runtime::Smolder];

fn run(runtime: Runtime, image: &str) {
    sh(&format!("{} --rm {image} {} true", runtime.ctr_run(), unique("bench")));
}

pub fn measure() -> Vec<Row> {
    let [one] = time_steps(ROUNDS, |side, _| run(RUNTIMES[side], BUSYBOX));
    let [ten] = collect_times(7, |side, _| {
        let start = || run(RUNTIMES[side], BUSYBOX);
        seconds(|| std::thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(start))))) / 10.0
    });
    let containers = RUNTIMES.map(|runtime| runtime.idle(""));
    let [exec, pause, resume] = time_steps(ROUNDS, |side, step| {
        let id = &containers[side].id;
        let verbs = [
            format!("exec --exec-id {} {id} true", unique("bench")),
            format!("pause {id}"),
            format!("resume {id}"),
        ];
        sh(&format!("ctr task {}", verbs[step]));
    });
    vec![
        Row::Ratio("ctr run --rm ... true", one, Some(1.0)),
        Row::Ratio("ten starts at once, per start", ten, Some(1.5)),
        Row::Ratio("ctr task exec ... true", exec, Some(1.25)),
        Row::Ratio("ctr task pause", pause, None),
        Row::Ratio("ctr task resume", resume, None),
    ]
}

pub fn images() -> Vec<Row> {
    let against_busybox = |name, image: &str| {
        let [times] = time_steps(ROUNDS, |side, _| run(Runtime::Smolder, [BUSYBOX, image][side]));
        Row::Ratio(name, times, Some(1.1))
    };
    let deep = against_busybox("ctr run with 127 layers", &busybox_of_127_layers().name);
    // The first start converts the image's layers, and is not timed.
    let runtimes = [Runtime::Smolder, Runtime::SmolderOn("overlayfs")];
    run(runtimes[1], BUSYBOX);
    let [times] = time_steps(ROUNDS, |side, _| run(runtimes[side], BUSYBOX));
    let converted = Row::Ratio("ctr run on the overlayfs snapshotter", times, Some(1.1));
    vec![deep, converted, against_busybox("ctr run with an image of 3 GiB", &large_busybox(3 << 10).name)]
}
