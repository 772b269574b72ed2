//! A checkpoint that runs out of space, or is damaged, harms no other checkpoint. The faults suite tests
//! checkpoints that a kill interrupts.

use smolder_tests::host::{ROOT, fill_disk, with_settings};

use super::*;

fn with_two_checkpoints() -> Container {
    let container = start_repl("");
    for name in ["one", "two"] {
        eval(&container, &format!("n={name}; echo {name} > /f"));
        container.checkpoint(name);
    }
    container
}

/// Rolls back to each checkpoint, and asserts that the variable `n` and the file `/f` hold its name.
fn assert_all_load(container: &Container) {
    for name in checkpoint_names() {
        container.roll_back(&name).ok();
        assert_eq!(eval(container, "echo $n; cat /f"), format!("{name}\n{name}"));
    }
}

#[test]
fn a_full_disk_at_any_step_leaves_the_sandbox_running_and_every_checkpoint_loadable() {
    test(|| {
        // With a reserve, the checkpoint would be refused before its first step.
        let _settings = with_settings("reserve = \"0\"");
        let container = with_two_checkpoints();
        eval(&container, "n=full; echo full > /f; dd if=/dev/urandom of=/bulk bs=1M count=2");
        let sum = eval(&container, "md5sum /bulk");
        let filler = fill_disk(0);
        let mut failures = 0;
        while let refused @ Outcome { status: 1.., .. } =
            try_sh(&format!("smolder checkpoint {} full", container.id))
        {
            refused.fails_with("No space left");
            assert_eq!(checkpoint_names(), ["one", "two"]);
            failures += 1;
            sh(&format!("truncate -s -{}K {ROOT}/filler; sync", (16 << failures).min(1024)));
        }
        assert!(failures > 3);
        assert_eq!(eval(&container, "md5sum /bulk"), sum);
        drop(filler);
        eval(&container, "n=after; echo after > /f");
        container.checkpoint("after");
        assert_all_load(&container);
        assert_eq!(eval(&container, "md5sum /bulk"), sum);
    });
}

#[test]
fn a_damaged_checkpoint_is_refused_and_can_be_forgotten() {
    test(|| {
        let container = with_two_checkpoints();
        assert_all_load(&container);
        // The guest's kernel is loaded at 16 MiB, so the page at 17 MiB is in use and has a checksum.
        sh(&format!(
            "cd {ROOT}/checkpoints/default/one; printf damage | dd of=memory bs=1 seek=17M conv=notrunc"
        ));
        container.roll_back("one").fails_with("cannot use the checkpoint one: memory or sums is damaged");
        sh(&format!("truncate -s 9 {ROOT}/checkpoints/default/one/checkpoint.json"));
        assert!(try_sh("smolder log").stderr.contains("one: checkpoint.json is damaged"));
        sh("smolder forget one");
        assert_all_load(&container);
    });
}
