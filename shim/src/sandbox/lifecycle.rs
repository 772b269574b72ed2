//! Which verb may be carried out when. The rules are runc's, and this file has no effects.

use super::{FIRST, Life, Verb};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Before Create, and after Delete.
    #[default]
    Absent,
    Created,
    Running,
    /// Seen only by observers: the owner takes no verb meanwhile.
    Pausing,
    Paused,
    Stopped,
}

pub fn no_such_process(name: &str) -> Error {
    Error::NotFound(if name == FIRST {
        "container not created".into()
    } else {
        format!("no process {name:?}")
    })
}

impl Verb {
    pub fn kills_the_task(&self) -> bool {
        matches!(self, Self::Kill { process, signal: libc::SIGKILL, .. } if process == FIRST)
    }

    /// The process that it is about.
    pub fn subject(&self) -> &str {
        match self {
            Self::Exec(process, ..)
            | Self::Start(process)
            | Self::Kill { process, .. }
            | Self::Resize { process, .. }
            | Self::CloseStdin(process)
            | Self::Delete(process) => process,
            _ => FIRST,
        }
    }
}

/// `subject` is the state of [`Verb::subject`], if there is such a process.
pub fn admit(verb: &Verb, phase: Phase, subject: Option<Life>) -> Result<()> {
    use {Phase::*, Verb::*};
    let refuse = |why| Err(Error::WrongState(why));
    let is_first = verb.subject() == FIRST;
    match (verb, phase, subject) {
        (Shutdown, ..) | (Create(_), Absent, _) => Ok(()),
        (Create(_), ..) => Err(Error::Exists("the task".into())),
        (_, Absent, _) => Err(no_such_process(FIRST)),
        (Exec(name, ..), _, Some(_)) => Err(Error::Exists(format!("process {name:?}"))),
        (Exec(..) | Start(_), Pausing | Paused, _) => refuse("cannot start a process in a paused container"),
        (Exec(..) | Start(_), Stopped, _) => refuse("cannot start a process in a stopped container"),
        (Exec(..), ..) => Ok(()),
        (_, _, None) => Err(no_such_process(verb.subject())),

        (Start(_), _, Some(Life::Created)) => Ok(()),
        (Start(_), ..) => refuse("the process has already started"),
        (Kill { .. }, _, Some(Life::Stopped(_))) => Err(Error::finished()),
        (Kill { .. }, _, Some(Life::Created)) if !is_first => refuse("the process has not started"),
        (Delete(_), _, Some(Life::Running)) => refuse("cannot delete a process that has not stopped"),
        (Update(_), Stopped, _) => refuse("cannot update a stopped container"),
        (Pause, Running, _) | (Resume, Paused, _) => Ok(()),
        (Pause, ..) => refuse("only a running container can be paused"),
        (Resume, ..) => refuse("the container is not paused"),
        (
            Kill { .. } | Delete(_) | Update(_) | Resize { .. } | CloseStdin(_) | CountProcesses | Measure,
            ..,
        ) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::sandbox::Exit;

    const STOPPED: Life = Life::Stopped(Exit { status: 0, at: std::time::UNIX_EPOCH });

    fn kill(process: &str) -> Verb {
        Verb::Kill { process: process.into(), signal: 9, all: false }
    }

    /// What the owner does with each verb that it is allowed, and asserts what it then relies on.
    #[derive(Clone, Default)]
    struct Model {
        phase: Phase,
        processes: BTreeMap<String, Life>,
    }

    impl Model {
        fn try_verb(&mut self, verb: &Verb) -> bool {
            let name = verb.subject().to_owned();
            let life = self.processes.get(&name).copied();
            if admit(verb, self.phase, life).is_err() {
                return false;
            }
            let has_vm = matches!(self.phase, Phase::Created | Phase::Running);
            match verb {
                Verb::Create(_) | Verb::Exec(..) => {
                    assert_eq!(self.processes.insert(name.clone(), Life::Created), None);
                    assert!(has_vm || name == FIRST);
                    self.phase = if name == FIRST { Phase::Created } else { self.phase };
                }
                Verb::Start(_) => {
                    assert!(has_vm && life == Some(Life::Created));
                    self.phase = if name == FIRST { Phase::Running } else { self.phase };
                    self.processes.insert(name, Life::Running);
                }
                Verb::Kill { .. } if name == FIRST => {
                    self.processes.values_mut().for_each(|life| *life = STOPPED);
                    self.phase = Phase::Stopped;
                }
                Verb::Kill { .. } => assert_eq!(self.processes.insert(name, STOPPED), Some(Life::Running)),
                Verb::Delete(_) if name == FIRST => {
                    assert!(matches!(self.phase, Phase::Created | Phase::Stopped));
                    *self = Self::default();
                }
                Verb::Delete(_) => assert_ne!(self.processes.remove(&name).unwrap(), Life::Running),
                Verb::Pause => assert_eq!(std::mem::replace(&mut self.phase, Phase::Paused), Phase::Running),
                Verb::Resume => assert_eq!(std::mem::replace(&mut self.phase, Phase::Running), Phase::Paused),
                _ => assert!(life.is_some()),
            }
            true
        }
    }

    #[test]
    fn no_order_of_verbs_misuses_the_vm_or_leaves_a_task_that_cannot_be_removed() {
        let (mut random, mut model, mut pauses) = (fastrand::Rng::with_seed(4), Model::default(), 0);
        for _ in 0..50_000 {
            let name = random.choice([FIRST, "a", "b"]).unwrap().to_owned();
            let verb = match random.u8(..9) {
                0 => Verb::Create(Box::default()),
                1 => Verb::Exec(name, Box::default(), Default::default()),
                2 | 3 => Verb::Start(name),
                4 => kill(&name),
                5 => Verb::Delete(name),
                6 => Verb::Pause,
                7 => Verb::Resume,
                _ => Verb::CloseStdin(name),
            };
            pauses += usize::from(model.try_verb(&verb) && matches!(verb, Verb::Pause));

            let mut removed = model.clone();
            removed.try_verb(&kill(FIRST));
            removed.try_verb(&Verb::Delete(FIRST.into()));
            assert_eq!(removed.phase, Phase::Absent);
        }
        assert!(pauses > 500, "the walk hardly reached a running task: {pauses}");
    }
}
