//! Injects each fault at each step of each operation, or at the steps that `SEED` and `STEPS` choose.
//!
//! Afterwards the task is intact, or is dead and says why. All acknowledged data is there, and `tidy` finds
//! nothing left behind.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use smolder_tests::container::unique;
use smolder_tests::host::{ROOT, Undo, with_checkpoints, with_cni};
use smolder_tests::image::{Image, Layer};
use smolder_tests::layers::{archive, entry};
use smolder_tests::repl::{REPL_SCRIPT, eval, try_eval};
use smolder_tests::shell::{quote, within};
use smolder_tests::*;

use crate::injection::{Fault, Step, run_with_fault};
use crate::{is_full_run, report, setting};

const NO_VOLUME: &str = "--cni --mount type=bind,src=/tmp/share,dst=/share,options=rbind:rw";
const FLAGS: &str =
    "--cni --mount type=bind,src=/tmp/share,dst=/share,options=rbind:rw --annotation smolder.volume.data=/v";

/// A script that frees the CNI addresses, which `ctr` does not release for a detached container.
const FREE_ADDRESSES: &str = "rm -f /run/test-addresses/test/{10,fd00}*";

/// One run of an operation, with a fault or without.
struct Trial {
    plan: Option<(Fault, String)>,
    steps: Vec<Step>,
    /// The text that the container writes. No two trials have the same token.
    token: String,
    has_died: bool,
}

impl Trial {
    /// Runs `operation` with this trial's fault, repairs the fault, and returns whether the operation
    /// succeeded.
    fn run(&mut self, operation: impl FnOnce() -> Outcome + Send) -> bool {
        let outcome;
        (outcome, self.steps) =
            run_with_fault(operation, self.plan.as_ref().map(|(fault, step)| (*fault, &**step)));
        eprintln!("{outcome:?}");
        let Some((fault, _)) = self.plan else {
            outcome.ok();
            return true;
        };
        fault.repair();
        // containerd keeps a lost client's lease, and all that the lease holds, for a day.
        sh("ctr leases ls | awk '/gc.expire/ {print $1}' | xargs -r ctr leases rm");
        assert!(outcome.status == 0 || !outcome.stderr.is_empty(), "it failed and gave no reason");
        outcome.status == 0
    }

    /// Starts a container with the token in its memory, its upper, a bind mount and a volume.
    fn start_container(&self) -> Container {
        self.start_container_with(FLAGS)
    }

    fn start_container_with(&self, flags: &str) -> Container {
        let container = Runtime::Smolder.start(flags, REPL_SCRIPT);
        let write = "for file in /f /share/f /v/f; do echo $n | dd of=$file conv=fsync 2> /dev/null; done";
        assert_eq!(eval(&container, &format!("n={}; {write}", self.token)), "");
        container
    }

    fn assert_has_all_tokens(&self, output: &str) {
        assert_eq!(output.split_whitespace().collect::<Vec<_>>(), [&self.token; 4]);
    }

    /// Asserts that the task has ended and says why. Only the death of one of its own processes may end a
    /// task.
    fn assert_dead_with_a_reason(&mut self, container: &Container, answer: &Outcome) {
        assert!(matches!(self.plan, Some((Fault::Shim | Fault::Vmm | Fault::FileServer, _))), "{answer:?}");
        let is_explained = || match &*container.status() {
            "STOPPED" => container.field("failure").is_string(),
            "ABSENT" => sh("journalctl -u containerd -n 200")
                .contains(&format!("the shim of {} was killed", container.id)),
            _ => false,
        };
        assert!(
            within(Duration::from_secs(60), is_explained),
            "it is {}, and says nothing",
            container.status()
        );
        self.has_died = true;
    }

    /// Asserts that the container is intact, or has died and starts again. Either way it is left running.
    ///
    /// If `is_suspended`, a snapshot was durable at the fault, so even the container's memory must be intact.
    fn assert_intact_or_dead(&mut self, container: &Container, is_suspended: bool) {
        const ALL: &str = "echo $n; cat /f /share/f /v/f";
        if container.status() == "PAUSED" {
            eprintln!("{:?}", container.task("resume"));
        }
        let answer = try_eval(container, ALL);
        if answer.status == 0 {
            return self.assert_has_all_tokens(&answer.stdout);
        }
        self.assert_dead_with_a_reason(container, &answer);
        container.task("rm");
        container.task("start -d --null-io").ok();
        if is_suspended {
            self.assert_has_all_tokens(&eval(container, ALL));
        } else {
            assert_eq!(eval(container, "cat /share/f /v/f"), format!("{0}\n{0}", self.token));
        }
    }
}

/// Chooses the pairs of a fault and a step to try. `FAULT=Vmm:create-api-1` chooses that pair alone.
///
/// Each pair is ranked by its own hash, so adding or removing a step does not change the rank of another.
fn plans(steps: &[Step]) -> Vec<(Fault, &str)> {
    let steps_per_fault = setting("STEPS").unwrap_or(if is_full_run() { usize::MAX } else { 1 });
    let seed = setting::<u64>("SEED").unwrap_or(0);
    let only = setting::<String>("FAULT");
    let mut plans = Vec::new();
    for fault in Fault::ALL {
        let possible = steps.iter().filter(|step| step.faults.contains(&fault));
        let mut possible: Vec<_> = possible.map(|step| &*step.name).collect();
        possible.retain(|step| only.as_ref().is_none_or(|only| *only == format!("{fault:?}:{step}")));
        possible.sort_by_cached_key(|step| image::digest(format!("{seed} {fault:?} {step}").as_bytes()));
        plans.extend(possible.into_iter().take(steps_per_fault).map(|step| (fault, step)));
    }
    plans
}

/// Runs `test` once without a fault to learn its steps, and then once for each chosen fault and step.
fn sweep(name: &str, test: impl Fn(&mut Trial)) {
    sh("mkdir /tmp/share; smolder volume create data --size 16m");
    let _storage = Undo("rm -r /tmp/share; smolder volume rm data".into());
    let _network = with_cni();
    let attempt = |plan| {
        sh(FREE_ADDRESSES);
        let mut trial = Trial { plan, steps: Vec::new(), token: unique("token"), has_died: false };
        let has_passed = catch_unwind(AssertUnwindSafe(|| tidy(|| test(&mut trial)))).is_ok();
        (trial, has_passed)
    };
    // The first start builds a template, which would add steps that do not recur.
    Runtime::Smolder.run(FLAGS, "true").ok();
    let (Trial { steps, .. }, has_passed) = attempt(None);
    let plans = plans(&steps);
    assert!(has_passed && !plans.is_empty(), "without a fault it has {} steps", steps.len());
    let mut failures = Vec::new();
    let mut deaths = 0;
    let mut late = 0;
    for &(fault, step) in &plans {
        eprintln!("FAULT={fault:?}:{step}");
        let (trial, has_passed) = attempt(Some((fault, step.into())));
        failures.extend((!has_passed).then(|| format!("FAULT={fault:?}:{step}")));
        deaths += usize::from(trial.has_died);
        late += usize::from(trial.steps.iter().all(|met| met.name != step));
    }
    let steps = steps.len();
    let faults = plans.len();
    report(&format!(
        "{name} has {steps} steps; of {faults} faults, {deaths} ended the task, and {late} came late, \
        since their step did not recur"
    ));
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(late <= faults / 2, "most faults missed the operation");
    sh(&format!("cd {ROOT}/volumes/default/data; e2fsck -E journal_only -p data.ext4; e2fsck -fn data.ext4"));
}

#[test]
fn during_an_unpack() {
    sweep("unpack", |trial| {
        let text = trial.token.repeat(100_000);
        let layers = ["a", "b"]
            .map(|name| Layer::gzip(&archive(&[entry(tar::EntryType::Regular, name, 0o644, &*text)])));
        let image = Image::new(Some(BUSYBOX), &layers);
        let container = Container::named();
        // The image disk is made for the image's first container, so the operation creates one.
        let is_done = trial.run(|| match image.import("smolder") {
            Outcome { status: 0, .. } => {
                try_sh(&format!("ctr container create --snapshotter smolder {} {}", image.name, container.id))
            }
            failed => failed,
        });
        if !is_done {
            image.import("smolder").ok();
        }
        let sum = sh(&Runtime::Smolder.command("", &image.name, "cat /a /b | sha256sum"));
        assert_eq!(format!("sha256:{sum}"), image::digest(text.repeat(2).as_bytes()) + "  -");
        // An interrupted `container create` may leave a snapshot that has no container.
        try_sh(&format!("ctr snapshots --snapshotter smolder rm {}", container.id));
    });
}

fn create(trial: &mut Trial) {
    let container = Container::named();
    let run = format!(
        "{} -d --null-io {FLAGS} {BUSYBOX} {} sh -c {}",
        Runtime::Smolder.ctr_run(),
        container.id,
        quote(REPL_SCRIPT)
    );
    if trial.run(|| try_sh(&run))
        && let answer @ Outcome { status: 1.., .. } = try_eval(&container, "ls /share /v")
    {
        trial.assert_dead_with_a_reason(&container, &answer);
    }
    // The container's name, cgroup and volume must be free for a new container.
    let id = container.id.clone();
    drop(container);
    let container = Container { id };
    sh(FREE_ADDRESSES);
    sh(&run);
    assert_eq!(eval(&container, "touch /share/f /v/f; echo done"), "done");
}

#[test]
fn during_a_create() {
    sweep("create", create);
}

#[test]
fn while_a_template_is_built() {
    sweep("a first create", |trial| {
        // Remove the templates that have one writable disk, as this container's does.
        sh(&format!("rm -r {ROOT}/templates/*-1-0-1s-*"));
        create(trial);
    });
}

#[test]
fn during_a_pause() {
    sweep("pause", |trial| {
        let container = trial.start_container();
        let is_suspended = trial.run(|| container.task("pause"));
        trial.assert_intact_or_dead(&container, is_suspended);
    });
}

#[test]
fn during_a_wake() {
    sweep("wake", |trial| {
        let container = trial.start_container();
        container.pause();
        container.await_snapshot();
        trial.run(|| container.task("resume"));
        // A guest that may have run again is never taken back to its snapshot.
        let is_suspended = !trial.steps.iter().any(|step| step.name == "remove-asleep.json-1");
        trial.assert_intact_or_dead(&container, is_suspended);
    });
}

/// A guest that has no writable disk thaws before its snapshot is invalidated, so this sweep has no volume.
#[test]
fn during_a_standby_and_its_wake() {
    // A second bind mount replaces the volume at `/v`.
    let flags = format!("{NO_VOLUME} --mount type=bind,src=/tmp/share,dst=/v,options=rbind:rw");
    let network = with_cni();
    Runtime::Smolder.run("--cni", "true").ok();
    drop(network);
    sweep("a standby and its wake", |trial| {
        let container = trial.start_container_with(&flags);
        trial.run(|| try_sh(&format!("smolder standby {0} && smolder wake {0}", container.id)));
        let has = |name| trial.steps.iter().any(|step| step.name == name);
        let is_suspended = has("rename-asleep.json-1") && !has("remove-asleep.json-1");
        trial.assert_intact_or_dead(&container, is_suspended);
    });
}

#[test]
fn during_a_checkpoint() {
    sweep("checkpoint", |trial| {
        let _checkpoints = with_checkpoints();
        let container = trial.start_container();
        container.checkpoint("earlier");
        container.await_successor();
        let is_kept = trial.run(|| try_sh(&format!("smolder checkpoint {} cut", container.id)));
        trial.assert_intact_or_dead(&container, false);
        let is_there = is_kept || sh("smolder log --json").contains("\"cut\"");
        for name in is_there.then_some("cut").into_iter().chain(["earlier"]) {
            eval(&container, "n=later; echo later | tee /f /v/f");
            container.roll_back(name).ok();
            trial.assert_has_all_tokens(&eval(&container, "echo $n; cat /f /share/f /v/f"));
        }
    });
}

#[test]
fn during_a_delete() {
    sweep("delete", |trial| {
        let container = trial.start_container();
        trial.run(|| try_sh(&format!("ctr task rm -f {0}; ctr container rm {0}", container.id)));
        let id = container.id.clone();
        drop(container);
        assert!(!sh("ctr container ls -q").contains(&id));
        assert_eq!(Runtime::Smolder.run(FLAGS, "cat /v/f").ok(), trial.token);
    });
}
