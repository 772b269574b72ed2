//! Strikes a container at random moments while it changes its files. `SEED` chooses other changes and moments.

use std::time::Duration;

use smolder_tests::host::fill_disk;
use smolder_tests::*;

#[test]
fn after_each_kind_of_strike_the_files_are_of_one_instant_since_the_last_sync() {
    tidy(|| {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        let mut random = fastrand::Rng::with_seed(seed);
        let container = Container::named();
        let log = container.log_path().display().to_string();
        model::start(&container, seed, &log);
        for strike in ["vmm", "shim", "panic", "full disk"] {
            model::await_sync(&log);
            std::thread::sleep(Duration::from_millis(random.u64(..5000)));
            println!("seed {seed}, strike: {strike}");
            match strike {
                "vmm" => container.crash(),
                "shim" => container.kill_shim(),
                "panic" => {
                    container.exec("echo c > /proc/sysrq-trigger");
                    container.wait();
                    container.assert_removed_with(137);
                }
                _ => {
                    // The model cannot tell that a sync has failed, so its reports from here on are dropped.
                    let reports = std::fs::read(&log).unwrap();
                    let _full = fill_disk(random.u64(..200_000));
                    std::thread::sleep(Duration::from_secs(3));
                    container.task("kill -s KILL");
                    container.wait();
                    container.task("rm").ok();
                    std::fs::write(&log, reports).unwrap();
                }
            }
            model::assert_recovers(&container, &log);
        }
    });
}
