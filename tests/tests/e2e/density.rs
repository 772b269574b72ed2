//! Many sandboxes on one host.

use smolder_tests::*;

/// Keeps a random word in its memory and in a file. It prints the word at its start, and both copies at SIGUSR1.
const KEEPER: &str = "read word < /proc/sys/kernel/random/uuid; echo $word > /word
    trap 'read saved < /word; echo $word $saved; exit' USR1; echo $word; sleep infinity & wait";

#[test]
fn five_hundred_sandboxes_sleep_at_once_and_each_wakes_with_its_own_data() {
    tidy(|| {
        let fall_asleep = |_| {
            let container = Runtime::Smolder.start("", KEEPER);
            container.await_log("\n");
            container.smolder("standby").ok();
            container
        };
        let sleepers: Vec<_> = (0..500).map(fall_asleep).collect();
        assert_eq!(sh("smolder ls --json | grep -o '\"state\": *\"standby\"' | wc -l"), "500");
        assert_eq!(host::processes("firecracker").len(), 0);
        println!("seen: {}", sh(&format!("echo $(free -m | grep Mem) $(df -m {} | tail -1)", host::ROOT)));

        let words: std::collections::HashSet<_> = sleepers.iter().map(Container::log).collect();
        assert_eq!(words.len(), 500);
        for container in sleepers {
            let word = container.log().trim().to_owned();
            container.task("kill -s USR1").ok();
            container.await_log(&format!("{word} {word}"));
        }
    });
}
