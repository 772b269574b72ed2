//! A seeded walk over every verb, with packets, idleness, failures and reboots between them.

use std::collections::BTreeMap;

use super::*;
use crate::sandbox::Exit;

const STOPPED: Life = Life::Stopped(Exit { status: 0, at: std::time::UNIX_EPOCH });

fn kill(process: &str, signal: i32) -> Verb {
    Verb::Kill { process: process.into(), signal, all: false }
}

/// What the owner does with each verb that it is allowed, and asserts what it then relies on.
#[derive(Clone, Default)]
struct Model {
    phase: Phase,
    processes: BTreeMap<String, Life>,
    has_vm: bool,
    has_snapshot: bool,
    /// The disk is full, or the snapshot does not load.
    is_failing: bool,
    restores: usize,
}

impl Model {
    fn sleep(&mut self, phase: Phase) {
        if self.has_vm && !self.is_failing {
            (self.has_vm, self.has_snapshot) = (false, true);
        }
        self.phase = if self.has_vm { Phase::Running } else { phase };
    }

    fn wake(&mut self) -> bool {
        assert!(self.has_snapshot && !self.has_vm, "a second VM, or one from nothing");
        if !self.is_failing {
            (self.has_vm, self.has_snapshot, self.phase) = (true, false, Phase::Running);
            self.restores += 1;
        }
        self.has_vm
    }

    fn try_verb(&mut self, verb: &Verb) -> bool {
        let (name, before) = (verb.subject().to_owned(), self.phase);
        let life = self.processes.get(&name).copied();
        if admit(verb, before, life).is_err() || (verb.wakes(before).is_some() && !self.wake()) {
            return false;
        }
        match verb {
            Verb::Create(_) => {
                assert_eq!(self.processes.insert(name, Life::Created), None);
                self.has_vm = !self.has_snapshot;
                self.phase = if self.has_vm { Phase::Created } else { Phase::Stored };
            }
            Verb::Exec(..) => assert!(self.has_vm && self.processes.insert(name, Life::Created).is_none()),
            Verb::Start(_) => {
                assert!(self.has_vm && life == Some(Life::Created));
                self.phase = if name == FIRST { Phase::Running } else { self.phase };
                self.processes.insert(name, Life::Running);
            }
            Verb::Kill { .. } if verb.kills_the_task() => {
                self.processes.values_mut().for_each(|life| *life = STOPPED);
                (self.has_vm, self.has_snapshot, self.phase) =
                    (false, before == Phase::Stored, Phase::Stopped);
            }
            Verb::Kill { .. } => {
                assert!(self.has_vm || matches!(before, Phase::Paused | Phase::Stored), "a signal is lost");
                self.processes.extend((name != FIRST && self.has_vm).then_some((name, STOPPED)));
            }
            Verb::Delete(_) if name == FIRST => {
                assert!(matches!(before, Phase::Created | Phase::Stored | Phase::Stopped));
                self.forget();
            }
            Verb::Delete(_) => assert_ne!(self.processes.remove(&name).unwrap(), Life::Running),
            Verb::Pause | Verb::Standby => {
                assert!(matches!(before, Phase::Running | Phase::Standby));
                self.sleep(if let Verb::Pause = verb { Phase::Paused } else { Phase::Standby });
            }
            Verb::Resume | Verb::Wake => assert!(self.has_vm && self.phase == Phase::Running),
            Verb::Checkpoint(..) => {
                assert!(matches!(before, Phase::Running | Phase::Standby | Phase::Paused))
            }
            Verb::Storage(Chore::Detach(_)) => assert!(self.has_vm && self.phase == Phase::Running),
            Verb::Rollback(..) | Verb::Storage(Chore::Reset) => {
                assert!(
                    matches!(before, Phase::Running | Phase::Standby),
                    "it would thaw what is not to run"
                );
                (self.has_vm, self.has_snapshot, self.phase) = (true, false, Phase::Running);
            }
            _ => assert!(life.is_some() && self.phase == before, "looking woke it"),
        }
        true
    }

    fn forget(&mut self) {
        (self.phase, self.has_vm) = (Phase::Absent, false);
        self.processes.clear();
    }
}

fn any_verb(random: &mut fastrand::Rng) -> Verb {
    let name = random.choice([FIRST, "a", "b"]).unwrap().to_owned();
    match random.u8(..22) {
        0 => Verb::Create(Box::default()),
        1 => Verb::Exec(name, Box::default(), Default::default()),
        2 | 3 => Verb::Start(name),
        4 => kill(&name, libc::SIGKILL),
        5 => kill(&name, libc::SIGTERM),
        6 => Verb::Delete(name),
        7 => Verb::Pause,
        8 => Verb::Resume,
        9..12 => Verb::Standby,
        12 => Verb::Wake,
        13 => Verb::Measure,
        14 => Verb::CountProcesses,
        15 => Verb::ReadLog(tokio::sync::oneshot::channel().0),
        16 => Verb::Checkpoint(crate::sandbox::Wish::Keep(name), tokio::sync::oneshot::channel().0),
        17 => Verb::Rollback(name, tokio::sync::oneshot::channel().0),
        18 => Verb::Storage(Chore::Reset),
        19 => Verb::Storage(Chore::Detach(name)),
        20 => Verb::Storage(Chore::Refusals(tokio::sync::oneshot::channel().0)),
        _ => Verb::CloseStdin(name),
    }
}

#[test]
fn no_order_of_events_misuses_the_vm_loses_a_sleeper_or_leaves_a_task_that_cannot_be_removed() {
    let (mut random, mut model, mut moves) = (fastrand::Rng::with_seed(4), Model::default(), BTreeMap::new());
    for _ in 0..300_000 {
        let (before, verb) = (model.clone(), any_verb(&mut random));
        model.is_failing = random.u8(..10) == 0;
        match random.u8(..100) {
            0 => model.forget(),
            1..5 if model.phase == Phase::Standby => drop(model.wake()),
            _ => drop(model.try_verb(&verb)),
        }
        *moves.entry(format!("{:?} {:?}", before.phase, model.phase)).or_insert(0) += 1;

        assert_eq!(model.has_vm, matches!(model.phase, Phase::Created | Phase::Running));
        assert!(model.has_snapshot || !model.phase.is_asleep());
        assert!(model.has_snapshot || !before.has_snapshot || model.has_vm || verb.kills_the_task());
        assert!(before.phase != Phase::Paused || !model.has_vm || matches!(verb, Verb::Resume));

        let mut woken = Model { is_failing: false, ..model.clone() };
        for _ in 0..3 {
            woken.try_verb(&Verb::Wake);
        }
        assert_eq!(woken.restores - model.restores, usize::from(model.phase == Phase::Standby));

        let mut removed = Model { is_failing: true, ..model.clone() };
        removed.try_verb(&kill(FIRST, libc::SIGKILL));
        removed.try_verb(&Verb::Delete(FIRST.into()));
        assert_eq!(removed.phase, Phase::Absent);
    }
    for reached in [
        "Running Standby",
        "Standby Running",
        "Standby Paused",
        "Standby Stopped",
        "Paused Running",
        "Stored Running",
    ] {
        assert!(moves[reached] > 100, "the walk hardly reached {reached}: {moves:?}");
    }
}

#[test]
fn a_member_can_be_removed_in_every_phase_of_its_pod_and_added_only_to_a_living_one() {
    use Phase::*;
    for pod in [Absent, Created, Running, Standby, Paused, Stopped] {
        let admits = |verb: Verb, life| admit_member(&verb, pod, life, life).is_ok();
        assert_eq!(admits(Verb::Create(Box::default()), None), matches!(pod, Created | Running | Standby));
        assert!(admits(Verb::Delete(FIRST.into()), Some(STOPPED)), "{pod:?}");
        assert!(!admits(Verb::Exec("a".into(), Box::default(), Default::default()), Some(STOPPED)));
        assert!(
            !admits(Verb::Pause, Some(Life::Running)) && !admits(Verb::Create(Box::default()), Some(STOPPED))
        );
        // None is running once its pod's own task has gone.
        assert_eq!(admits(kill(FIRST, libc::SIGKILL), Some(Life::Running)), pod != Absent);
        assert_eq!(kill(FIRST, libc::SIGKILL).wakes(member_phase(pod, Some(Life::Running))), None);
    }
}
