//! Makes a sandbox safe from a shutdown of the host, which is about to kill all of its processes.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::id::ProcessId;
use crate::request::{ProcessRequest, Request};
use crate::status::ProcessState;

const PUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// Pauses the sandbox, so that its container's next task continues it. If the guest cannot be suspended, the task is
/// killed, which saves its files, and the error says so.
///
/// Kubelet never starts a pod's containers again. So a pod with `smolder.resume` is stopped, which saves its state, and any other pod
/// is left alone.
pub async fn prepare_for_host_shutdown(sandbox: &Handle) -> Result<()> {
    if sandbox.status().is_resumable {
        save_pod(sandbox).await;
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

/// Stops a pod, and waits until its state is on the node's disk. The push gets only a short time, because the network may be gone.
async fn save_pod(sandbox: &Handle) {
    let push_timeout = async {
        let _ = sandbox.subscribe().wait_for(|status| status.is_releasing_state).await;
        tokio::time::sleep(PUSH_TIMEOUT).await;
    };
    tokio::select! {
        () = kill_and_wait(sandbox) => {}
        () = push_timeout => {}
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
