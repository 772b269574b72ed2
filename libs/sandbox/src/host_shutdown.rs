//! Makes a sandbox safe from a shutdown of the host, which is about to kill all of its processes.

use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::id::ProcessId;
use crate::request::{ProcessRequest, Request};
use crate::status::ProcessState;

/// Pauses the sandbox, so that its container's next task continues it. If the guest cannot be suspended, the task is
/// killed, which saves its files, and the error says so.
///
/// Kubelet never starts a pod's containers again. So a pod with `smolder.resume` is stopped, which saves its state, and any other pod
/// is left alone.
pub async fn prepare_for_host_shutdown(sandbox: &Handle) -> Result<()> {
    if sandbox.status().is_resumable {
        kill_and_wait(sandbox).await;
    }
    if sandbox.status().is_pod {
        return Ok(());
    }
    match sandbox.call(Request::Pause).await {
        // A task that cannot be paused in its state is paused already, has not started, or has stopped and been saved.
        Ok(_) | Err(Error::WrongState(_) | Error::NotFound(_)) => Ok(()),
        Err(error) => {
            kill_and_wait(sandbox).await;
            Err(Error::Transition(format!(
                "the task was stopped, because it could not be put to sleep: {error}"
            )))
        }
    }
}

/// Returns when the task has stopped, which it does only after the save of its files.
async fn kill_and_wait(sandbox: &Handle) {
    let Ok(mut init) = sandbox.process(&ProcessId::Init) else { return };
    let kill = ProcessRequest::Kill { signal: libc::SIGKILL, all: false };
    // The kill is refused only if the task has stopped.
    let _ = sandbox.call(Request::Process(ProcessId::Init, kill)).await;
    let _ = init.wait_for(|status| matches!(status.state, ProcessState::Stopped(_))).await;
}
