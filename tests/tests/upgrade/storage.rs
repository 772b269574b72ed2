//! Volumes, drives, gates and staged changes that the release set up.

use serde_json::json;
use smolder_tests::{Runtime, sh, try_sh};

use crate::sandbox::{Sandbox, json, row_named, shared_dir};

/// A volume that no sandbox holds, and one that a sandbox in standby holds.
mod volumes {
    use super::*;

    const FREE: &str = "--annotation smolder.volume.free=/v";
    const HELD: &str = "--annotation smolder.volume.held=/v";

    #[test]
    fn before() {
        sh("smolder volume create free --size 16m; smolder volume create held --size 16m");
        Runtime::Smolder.run(FREE, "echo free > /v/file").ok();

        let holder = Sandbox::create("holder", HELD);
        holder.eval("echo first > /v/file");
        holder.checkpoint("with-volume");
        holder.eval("echo second > /v/file");
        holder.smolder("standby").ok();
        holder.keep();
    }

    #[test]
    fn after() {
        assert_eq!(row_named("smolder volume ls --json", "free")["bytes"], 16 << 20);
        sh("smolder volume grow free --size 128m");
        assert_eq!(Runtime::Smolder.run(FREE, "fallocate -l 64M /v/large && cat /v/file").ok(), "free");

        // The new programs respect the old shim's claim on the volume.
        let holder = Sandbox::open("holder");
        assert_eq!(row_named("smolder volume ls --json", "held")["sandbox"], "holder");
        Runtime::Smolder.run(HELD, "true").fails_with("is in use by holder");
        try_sh("smolder volume rm held").fails_with("is in use by holder");

        holder.move_to_new_shim();
        assert_eq!(holder.eval("cat /v/file"), "second");
        holder.roll_back("with-volume").ok();
        assert_eq!(holder.eval("cat /v/file; echo third > /v/file"), "first");
        drop(holder);
        assert_eq!(Runtime::Smolder.run(HELD, "cat /v/file").ok(), "third");
        sh("smolder volume rm free held");
    }
}

/// A drive that an annotation gave to a sandbox, and one that was attached to it later.
mod drives {
    use super::*;

    const TEAM: &str = "--annotation smolder.drive.team=/team";

    #[test]
    fn before() {
        sh("smolder drive create team; smolder drive create later");
        let sandbox = Sandbox::create("with-drives", TEAM);
        sandbox.cli("drive attach", "later /later").ok();
        sandbox.eval("exec 5>> /team/log; echo one >&5; echo attached > /later/file");
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("with-drives");
        assert_eq!(row_named("smolder drive ls --json", "team")["sandboxes"], json!(["with-drives"]));
        try_sh("smolder drive rm later").fails_with("is in use");
        assert_eq!(Runtime::Smolder.run(TEAM, "cat /team/log; echo two >> /team/log").ok(), "one");

        sandbox.move_to_new_shim();
        assert_eq!(sandbox.eval("echo three >&5; cat /team/log /later/file"), "one\ntwo\nthree\nattached");
        sandbox.cli("drive detach", "later").ok();
        assert_eq!(sandbox.eval("ls /later"), "");
        sandbox.cli("drive attach", "later /moved:ro").ok();
        assert_eq!(
            sandbox.eval("cat /moved/file; touch /moved/new"),
            "attached\ntouch: /moved/new: Read-only file system"
        );
        drop(sandbox);
        sh("smolder drive rm team later");
    }
}

/// Gates that the guest enforces, and one that the host's file server enforces.
mod gates {
    use super::*;

    #[track_caller]
    fn assert_gates_hold(sandbox: &Sandbox) {
        assert_eq!(sandbox.cli("gate", "").ok(), "deny  /shared/key\nro    /work\ndeny  /work/key");
        assert_eq!(
            sandbox.eval("cat /shared/key /work/key /work/open; touch /work/new"),
            "cat: can't open '/shared/key': Permission denied\n\
            cat: can't open '/work/key': Permission denied\n\
            open\n\
            touch: /work/new: Permission denied"
        );
    }

    #[test]
    fn before() {
        let sandbox = Sandbox::create("gated", "");
        sandbox.eval("echo host > /shared/key; echo guest > /work/key; echo open > /work/open");
        for gate in ["/shared/key deny", "/work/key deny", "/work ro"] {
            sandbox.cli("gate", gate).ok();
        }
        assert_gates_hold(&sandbox);
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("gated");
        assert_gates_hold(&sandbox);

        sandbox.move_to_new_shim();
        assert_gates_hold(&sandbox);
        let log = json("smolder gate --json --log gated");
        for (enforcer, gate) in [("guest", "/work/key"), ("host", "/shared/key")] {
            let denials = log.as_array().unwrap();
            assert!(denials.iter().any(|row| row["by"] == enforcer && row["gate"] == gate), "{log:#}");
        }

        sandbox.stop();
        sandbox.start();
        assert_gates_hold(&sandbox);
        sandbox.cli("gate", "/shared/key allow").ok();
        assert_eq!(sandbox.eval("cat /shared/key"), "host");
    }
}

/// Staged changes in a sandbox that is in standby, and in one that has stopped.
mod staged {
    use super::*;

    fn repository(id: &str) -> String {
        format!("{}.repository", shared_dir(id))
    }

    fn stage_changes(id: &str) -> Sandbox {
        let repository = repository(id);
        sh(&format!("mkdir -p {repository}; cd {repository}; echo old | tee changed contested deleted"));
        let mount = format!("--mount type=bind,src={repository},dst=/src,options=rbind:rw");
        let sandbox = Sandbox::create(id, &format!("{mount} --annotation smolder.staged=/src"));
        sandbox.eval("cd /src; echo new | tee added changed contested; rm deleted");
        sandbox
    }

    /// Returns one `NAME:CONTENT` line for each of the host's files.
    fn host_files(sandbox: &Sandbox) -> String {
        sh(&format!("cd {}; grep . *", repository(&sandbox.id)))
    }

    /// Checks that all changes are still staged, and applies one of them.
    fn apply_one(sandbox: &Sandbox) {
        assert_eq!(
            sandbox.diff("/src"),
            ["added /src/added", "changed /src/changed", "changed /src/contested", "deleted /src/deleted"]
        );
        sandbox.cli("apply", "/src/added").ok();
        assert_eq!(host_files(sandbox), "added:new\nchanged:old\ncontested:old\ndeleted:old");
    }

    /// Checks that the release's baseline tells the one file which the host has changed from the others.
    fn apply_the_rest(sandbox: &Sandbox) {
        sh(&format!("echo the host > {}/contested", repository(&sandbox.id)));
        sandbox.cli("apply", "").fails_with("contested");
        sandbox.cli("apply", "/src/changed /src/deleted").ok();
        assert_eq!(host_files(sandbox), "added:new\nchanged:new\ncontested:the host");
        sandbox.cli("apply", "--force").ok();
        assert_eq!(host_files(sandbox), "added:new\nchanged:new\ncontested:new");
        assert_eq!(sandbox.diff("/src"), [""; 0]);
    }

    #[test]
    fn before() {
        let suspended = stage_changes("staged-suspended");
        suspended.smolder("standby").ok();
        suspended.keep();

        let stopped = stage_changes("staged-stopped");
        stopped.stop();
        stopped.keep();
    }

    #[test]
    fn after() {
        let suspended = Sandbox::open("staged-suspended");
        apply_one(&suspended);
        suspended.move_to_new_shim();
        apply_the_rest(&suspended);

        let stopped = Sandbox::open("staged-stopped");
        apply_one(&stopped);
        stopped.start();
        apply_the_rest(&stopped);
    }
}
