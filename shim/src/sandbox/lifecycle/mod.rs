//! Which verb may be carried out when, and which wakes a sandbox. Where runc has a rule, it is that.
//! This file has no effects.

use super::{Chore, FIRST, Life, Verb};
use crate::activity::WakeReason;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Before Create, and after Delete.
    #[default]
    Absent,
    Created,
    /// Created, with a guest that slept under an earlier task and that Start will continue.
    Stored,
    Running,
    /// Asleep, and running as far as containerd knows.
    Standby,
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

impl Phase {
    pub fn is_asleep(self) -> bool {
        matches!(self, Self::Stored | Self::Standby | Self::Paused)
    }
}

impl Verb {
    /// Why a sandbox in `phase` has to wake before it can carry this out, if it has to.
    pub fn wakes(&self, phase: Phase) -> Option<WakeReason> {
        match (self, phase) {
            (Self::Resume, Phase::Paused) => Some(WakeReason::Resume),
            (Self::Start(_), Phase::Stored) => Some(WakeReason::Start),
            (Self::Create(_) | Self::Exec(..) | Self::Start(_), Phase::Standby) => Some(WakeReason::Exec),
            (Self::Kill { .. }, Phase::Standby) if !self.kills_the_task() => Some(WakeReason::Signal),
            (Self::Resize { .. }, Phase::Standby) => Some(WakeReason::Input),
            (Self::Wake | Self::Update(_), Phase::Standby) => Some(WakeReason::Request),
            (Self::Storage(chore), Phase::Standby)
                if !chore.only_looks() && !matches!(chore, Chore::Reset) =>
            {
                Some(WakeReason::Request)
            }
            _ => None,
        }
    }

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
    use Phase::{Absent, Paused, Pausing, Running, Stopped, Stored};
    use Verb::*;
    let refuse = |why| Err(Error::WrongState(why));
    let is_first = verb.subject() == FIRST;
    match (verb, phase, subject) {
        (Shutdown, ..) | (Create(_), Absent, _) => Ok(()),
        (Create(_), ..) => Err(Error::Exists("the task".into())),
        (_, Absent, _) => Err(no_such_process(FIRST)),
        (Exec(name, ..), _, Some(_)) => Err(Error::Exists(format!("process {name:?}"))),
        (Exec(..) | Start(_), Pausing | Paused, _) => refuse("cannot start a process in a paused container"),
        (Exec(..) | Start(_), Stopped, _) => refuse("cannot start a process in a stopped container"),
        (Exec(..), Stored, _) => {
            refuse("cannot start a process in a sleeping container that has not been started")
        }
        (Exec(..), ..) => Ok(()),
        (_, _, None) => Err(no_such_process(verb.subject())),

        (Start(_), _, Some(Life::Created)) => Ok(()),
        (Start(_), ..) => refuse("the process has already started"),
        (Kill { .. }, _, Some(Life::Stopped(_))) => Err(Error::finished()),
        (Kill { .. }, _, Some(Life::Created)) if !is_first => refuse("the process has not started"),
        (Delete(_), _, Some(Life::Running)) => refuse("cannot delete a process that has not stopped"),
        (Update(_), Stopped, _) => refuse("cannot update a stopped container"),
        (Pause | Standby | Wake, Running | Phase::Standby, _) | (Resume, Paused, _) => Ok(()),
        (Checkpoint(..) | Rollback(..), Running | Phase::Standby, _) | (Checkpoint(..), Paused, _) => Ok(()),
        (Storage(_), Running | Phase::Standby, _) | (Storage(Chore::Gate(..)), Phase::Created, _) => Ok(()),
        (Storage(chore), Phase::Created | Paused, _) if chore.only_looks() => Ok(()),
        (Standby | Wake | Rollback(..) | Storage(_), Pausing | Paused, _) => {
            refuse("the container is paused, and only resume wakes it")
        }
        (Standby | Wake | Checkpoint(..) | Rollback(..) | Storage(_), ..) => {
            refuse("the container is not running")
        }
        (Pause, ..) => refuse("only a running container can be paused"),
        (Resume, ..) => refuse("the container is not paused"),
        (
            Kill { .. }
            | Delete(_)
            | Update(_)
            | Resize { .. }
            | CloseStdin(_)
            | CountProcesses
            | Measure
            | MeasureAll
            | ReadLog(_),
            ..,
        ) => Ok(()),
    }
}

/// A member's phase is its pod's, but before its Create and after its end. `first` is its first process's state.
pub fn member_phase(pod: Phase, first: Option<Life>) -> Phase {
    match first {
        None => Phase::Absent,
        Some(Life::Stopped(_)) => Phase::Stopped,
        Some(_) => pod,
    }
}

pub fn admit_member(verb: &Verb, pod: Phase, first: Option<Life>, subject: Option<Life>) -> Result<()> {
    match (verb, first) {
        (Verb::Create(_), None) if !matches!(pod, Phase::Created | Phase::Running | Phase::Standby) => {
            Err(Error::WrongState("the pod's sandbox is not running"))
        }
        (Verb::Pause | Verb::Resume, Some(_)) => {
            Err(Error::Unsupported("pausing one container of a pod; pause the pod's sandbox".into()))
        }
        (Verb::Checkpoint(..) | Verb::Rollback(..), Some(_)) => Err(Error::Unsupported(
            "a checkpoint of one container of a pod; use `smolder checkpoint` on the pod".into(),
        )),
        _ => admit(verb, member_phase(pod, first), subject),
    }
}

#[cfg(test)]
mod tests;
