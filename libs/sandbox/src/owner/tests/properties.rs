//! Seeded random runs, in which requests overlap with each other, with exits and with packets. Half of the runs also
//! have failing steps, stalls and crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::backend::{GUEST_TIMEOUT, POD_BUNDLE};
use super::harness::{FOREVER, SANDBOX_ID, call, create, exec, kill, run, to_init, wait};
use super::world::{GuestCommand, tell_guest, world};
use crate::frontend::TaskEvent;
use crate::handle::Handle;
use crate::id::{ContainerId, ProcessId};
use crate::request::{ChangesQuery, CheckpointKind, ProcessRequest, Request, StatsScope, StorageRequest};
use crate::status::Phase;

const RUNS: u64 = 400;
const ACTIONS_PER_RUN: usize = 150;
const POD_CONTAINERS: [&str; 2] = ["web", "db"];

struct Run {
    random: Rng,
    sandbox: Handle,
    is_pod: bool,
    has_faults: bool,
    calls: JoinSet<()>,
}

impl Run {
    fn any_container(&mut self) -> (Handle, &'static str) {
        let id = self.random.choice(POD_CONTAINERS).unwrap();
        if self.is_pod && self.random.bool() {
            (self.sandbox.for_container(ContainerId::Pod(id.into())), id)
        } else {
            (self.sandbox.clone(), SANDBOX_ID)
        }
    }

    fn any_request(&mut self, container: &str) -> Request {
        let exec_id = ProcessId::Exec(self.random.choice(["a", "b"]).unwrap().into());
        let to_exec = |request| Request::Process(exec_id, request);
        let query = ChangesQuery {
            checkpoint: (self.random.u8(..3) == 0).then(|| "any".into()),
            freeze: self.random.bool(),
            ..ChangesQuery::default()
        };
        match self.random.u8(..48) {
            0..5 => create(container, if self.is_pod { POD_BUNDLE } else { "/nonexistent" }),
            5..11 => to_init(ProcessRequest::Start),
            11..14 => to_init(ProcessRequest::Delete),
            14 => to_init(kill(self.random.choice([libc::SIGKILL, libc::SIGKILL, libc::SIGTERM]).unwrap())),
            15..19 => to_exec(exec()),
            19..23 => to_exec(ProcessRequest::Start),
            23..25 => to_exec(kill(libc::SIGKILL)),
            25..27 => to_exec(ProcessRequest::Delete),
            27 => to_exec(ProcessRequest::Resize { columns: 80, rows: 24 }),
            28 => to_exec(ProcessRequest::CloseStdin),
            29..31 => Request::Pause,
            31..35 => Request::Resume,
            35..38 => Request::Standby,
            38 => Request::Wake,
            39 => Request::ReadLog,
            40 => Request::Checkpoint(CheckpointKind::Plain(String::new())),
            41 => Request::Checkpoint(CheckpointKind::Baked(String::new())),
            42 => Request::Rollback("any".into()),
            43 => Request::Reset,
            44 => Request::Resize(crate::NewSizes { upper: "1g".into(), ..Default::default() }),
            45 => Request::Update(Box::default()),
            46 => Request::Storage(StorageRequest::DetachDrive("any".into())),
            _ => Request::Storage(StorageRequest::ReadChanges(query)),
        }
    }

    async fn act(&mut self) {
        let (container, id) = self.any_container();
        let process = world(|world| self.random.choice(Vec::from_iter(world.processes.clone()))).unwrap_or(0);
        match self.random.u8(..100) {
            0..2 => tell_guest(GuestCommand::Exit(process, 3)),
            2..6 => world(|world| world.packet.notify_one()),
            6 if self.has_faults => tell_guest(GuestCommand::Crash),
            7 if self.has_faults => {
                tell_guest(GuestCommand::Stall(GUEST_TIMEOUT * self.random.u32(1..4) / 2))
            }
            8..20 if self.has_faults && world(|world| world.has_suspended_vm && world.hosts == 1) => {
                world(|world| world.helpers_killed.notify_one());
            }
            8..14 if !self.has_faults => {
                let asked_at = Instant::now();
                call(&container, Request::Refresh(StatsScope::AllMetrics)).await.unwrap();
                assert!(
                    asked_at.elapsed() < Duration::from_millis(500),
                    "the statistics waited for other work"
                );
            }
            _ => {
                let answered = call(&container, self.any_request(id));
                self.calls.spawn_local(async move { drop(answered.await) });
            }
        }
        sleep(Duration::from_millis(self.random.choice([0, 0, 50, 400, 2500]).unwrap())).await;
    }

    /// Checks what must hold at every moment, and returns the phase.
    fn check_invariants(&self) -> Phase {
        let status = self.sandbox.status();
        if !self.has_faults {
            assert_eq!(status.failure, "", "something failed without a fault");
        }
        world(|world| {
            assert!(world.vms <= world.hosts, "a VM has outlived its sandbox");
            // A paused guest has a VM only while it is being resumed, and its snapshot stays until then.
            if status.phase == Phase::Paused && !self.has_faults {
                assert!(
                    world.has_suspended_vm || world.vms == 1 || !world.has_unsaved_files,
                    "files were lost"
                );
            }
        });
        status.phase
    }

    /// Removes every task as containerd would, which must work in any state.
    async fn remove_everything(&mut self) {
        while let Some(answered) = self.calls.join_next().await {
            answered.unwrap();
        }
        let pod_containers = POD_CONTAINERS.map(|id| self.sandbox.for_container(ContainerId::Pod(id.into())));
        let order = if self.random.bool() { [0, 1, 2] } else { [2, 0, 1] };
        let handles = [&pod_containers[0], &pod_containers[1], &self.sandbox];
        for container in order.map(|index| handles[index]) {
            if container.process(&ProcessId::Init).is_ok() {
                let _ = call(container, to_init(kill(libc::SIGKILL))).await;
                wait(container, &ProcessId::Init).await;
                assert!(call(container, to_init(ProcessRequest::Delete)).await.is_ok());
            }
        }
    }
}

/// Checks that each task's events come in the order that containerd expects, and that every task was deleted.
fn check_events(events: &[(String, TaskEvent)]) {
    let mut running: BTreeMap<&str, BTreeSet<&ProcessId>> = BTreeMap::new();
    let mut exited = BTreeSet::new();
    let mut is_paused = false;
    for (id, event) in events {
        match event {
            TaskEvent::Created { .. } => {
                assert!(running.insert(id, BTreeSet::new()).is_none(), "a task was created twice");
                is_paused &= id != SANDBOX_ID;
            }
            TaskEvent::Started { process, .. } => {
                assert!(!is_paused && !exited.contains(id), "a process started in a paused or stopped task");
                assert!(running.get_mut(&**id).unwrap().insert(process), "a process started twice");
            }
            TaskEvent::Exited { process: ProcessId::Init, .. } => {
                let processes = running.get_mut(&**id).unwrap();
                processes.remove(&ProcessId::Init);
                assert!(processes.is_empty(), "the init process's exit came before an exec's");
                assert!(exited.insert(id), "a task exited twice");
            }
            TaskEvent::Exited { process, .. } => {
                assert!(running.get_mut(&**id).unwrap().remove(process), "an exec exited without running");
            }
            TaskEvent::Deleted { .. } => {
                assert!(
                    exited.remove(id) && running.remove(&**id).is_some(),
                    "a task was deleted before its exit"
                );
            }
            TaskEvent::Paused => assert!(!std::mem::replace(&mut is_paused, true)),
            TaskEvent::Resumed => assert!(std::mem::replace(&mut is_paused, false)),
            TaskEvent::ExecAdded(_) | TaskEvent::OutOfMemory => assert!(running.contains_key(&**id)),
        }
    }
    assert!(running.is_empty());
}

/// Does one run, and counts the changes of phase that it saw.
fn run_with_seed(seed: u64, changes: &mut BTreeMap<(Phase, Phase), usize>) {
    run(seed, async |sandbox, owner| {
        let has_faults = seed % 2 == 1;
        world(|world| world.failure_percent = if has_faults { 4 } else { 0 });
        let mut run = Run {
            random: Rng::with_seed(seed),
            sandbox,
            is_pod: seed.is_multiple_of(3),
            has_faults,
            calls: JoinSet::new(),
        };
        let mut phase = Phase::Absent;
        for _ in 0..ACTIONS_PER_RUN {
            run.act().await;
            let before = std::mem::replace(&mut phase, run.check_invariants());
            *changes.entry((before, phase)).or_default() += 1;
        }
        run.remove_everything().await;
        assert!(call(&run.sandbox, Request::Shutdown).await.is_ok());
        timeout(FOREVER, owner).await.expect("the owner did not end").unwrap();
        run.check_invariants();
        world(|world| {
            assert_eq!((world.hosts, world.vms), (0, 0), "something was not released");
            assert!(has_faults || !world.has_unsaved_files || world.has_suspended_vm, "files were lost");
            check_events(&world.events);
        });
    });
}

#[test]
fn in_any_order_of_events_requests_are_answered_files_are_kept_and_tasks_can_be_removed() {
    let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut changes = BTreeMap::new();
    for seed in first_seed..first_seed + RUNS {
        // The test harness shows this only if the test fails.
        println!("SEED={seed}");
        run_with_seed(seed, &mut changes);
    }
    use Phase::*;
    for change in [
        (Created, Running),
        (Running, Standby),
        (Standby, Running),
        (Standby, Paused),
        (Standby, Stopped),
        (Paused, Running),
        (Paused, Stopped),
        (Pending, Running),
        (Stopped, Absent),
    ] {
        assert!(changes.get(&change) >= Some(&5), "the runs hardly reached {change:?}: {changes:?}");
    }
}
