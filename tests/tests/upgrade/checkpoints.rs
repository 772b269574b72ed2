//! Checkpoints that the release made.

use smolder_tests::sh;

use crate::notes;
use crate::programs::Version;
use crate::sandbox::{Sandbox, row_named};

/// Three checkpoints of one sandbox, each on top of the one before.
mod chain {
    use super::*;

    /// Checks that the sandbox's memory and files are those of the checkpoint `chain-STEP`.
    #[track_caller]
    fn assert_at_step(sandbox: &Sandbox, step: u32) {
        let steps: Vec<_> = (1..=step).map(|step| step.to_string()).collect();
        let expected = format!("{} {step}: {}", notes::read("chain"), steps.join(" "));
        assert_eq!(sandbox.eval("echo $secret $step: $(cat /work/steps)"), expected);
    }

    #[track_caller]
    fn roll_back_to_step(sandbox: &Sandbox, step: u32) {
        sandbox.roll_back(&format!("chain-{step}")).ok();
        assert_at_step(sandbox, step);
    }

    fn take_step(sandbox: &Sandbox, step: u32) {
        sandbox.eval(&format!("step={step}; echo $step >> /work/steps"));
        sandbox.checkpoint(&format!("chain-{step}"));
    }

    #[test]
    fn before() {
        let sandbox = Sandbox::create("chain", "");
        for step in 1..=3 {
            take_step(&sandbox, step);
        }
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("chain");
        let parent = |name| row_named("smolder log --json", name)["parent"].take();
        assert!(parent("chain-1").is_null());
        assert_eq!([parent("chain-2"), parent("chain-3")], ["chain-1", "chain-2"]);
        roll_back_to_step(&sandbox, 2);

        sandbox.move_to_new_shim();
        assert_eq!(sandbox.field("checkpoint"), "chain-2");
        assert_eq!(sandbox.diff("--since chain-1"), ["changed /work/steps"]);
        roll_back_to_step(&sandbox, 1);
        roll_back_to_step(&sandbox, 3);
        take_step(&sandbox, 4);
        assert_eq!(parent("chain-4"), "chain-3");

        // A rollback replaces a guest that has the new agent with one that has the old agent.
        sandbox.stop();
        sandbox.start();
        roll_back_to_step(&sandbox, 2);

        sh("smolder forget chain-1 chain-2");
        roll_back_to_step(&sandbox, 4);

        sh(
            "smolder export chain-3 /var/tmp/chain-3; smolder import /var/tmp/chain-3 copy; rm /var/tmp/chain-3",
        );
        assert_at_step(&Sandbox::clone_from("copy", "chain"), 3);
    }
}

/// A baked checkpoint whose source is gone.
mod baked {
    use super::*;

    #[test]
    fn before() {
        let source = Sandbox::create("baked", "");
        source.eval("echo kept > /work/file; echo cleaned > /tmp/file");
        assert_eq!(source.cli("bake", "baked").ok(), "removed /tmp/file\nbaked");
    }

    #[test]
    fn after() {
        assert_eq!(row_named("smolder log --json", "baked")["baked"], true);
        let clone = Sandbox::clone_from("baked", "baked");
        clone.assert_shim(Version::WorkingTree);
        clone.assert_knows_secret();
        assert_eq!(clone.eval("cat /work/file; ls /tmp; echo again > /tmp/other"), "kept");

        // The new shim has the old guest agent clean the guest.
        assert_eq!(clone.cli("bake", "rebaked").ok(), "removed /tmp/other\nrebaked");
        Sandbox::clone_from("rebaked", "baked").assert_knows_secret();
    }
}

/// An export whose checkpoint and source are gone.
mod exported {
    use super::*;

    fn export_path() -> String {
        format!("{}/export", notes::DIR)
    }

    #[test]
    fn before() {
        let source = Sandbox::create("exported", "");
        let checksum = source.eval("head -c 1000000 /dev/urandom > /work/random; md5sum /work/random");
        notes::write("exported-checksum", &checksum);
        source.checkpoint("exported");
        drop(source);
        sh(&format!("smolder export exported {}; smolder forget exported", export_path()));
    }

    #[test]
    fn after() {
        assert_eq!(sh(&format!("smolder import {}", export_path())), "exported");
        let clone = Sandbox::clone_from("exported", "exported");
        clone.assert_knows_secret();
        assert_eq!(clone.eval("md5sum /work/random"), notes::read("exported-checksum"));
    }
}
