//! Pauses or removes each sandbox when its time has run out.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::record::{PauseMode, State};
use crate::sandboxes::Sandboxes;
use crate::server::Server;
use crate::time::{millis_after, now_millis};

/// How soon a pause or a removal is tried again after it has failed, as it does while containerd restarts.
const RETRY_SECONDS: u32 = 30;
/// Due times follow the wall clock, which can jump. No wait is longer than this.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Fills the index from the records in all of containerd's namespaces.
pub async fn load_index(server: &Arc<Server>) -> Result<()> {
    for namespace in server.containerd.namespaces().await? {
        for mut record in Sandboxes::new(server, &namespace)?.records().await? {
            // This makes a sandbox due at once if the last server did not finish creating it.
            if record.state == State::Creating {
                record.state = State::Killed;
            }
            server.index.set(&namespace, &record);
        }
    }
    Ok(())
}

pub async fn run(server: Arc<Server>) {
    loop {
        let now = now_millis();
        for (namespace, id) in server.index.take_due(now, millis_after(now, RETRY_SECONDS)) {
            let server = server.clone();
            tokio::spawn(async move {
                if let Err(error) = expire(&server, &namespace, id.clone()).await {
                    tracing::error!(namespace, id, %error, "cannot end a sandbox whose time has run out");
                }
            });
        }
        let wait =
            server.index.next_due().map(|due| Duration::from_millis(due.saturating_sub(now)).min(MAX_WAIT));
        let _ = tokio::time::timeout(wait.unwrap_or(Duration::MAX), server.index.changed()).await;
    }
}

async fn expire(server: &Arc<Server>, namespace: &str, id: String) -> Result<()> {
    let work = async move |sandboxes: Sandboxes| {
        let Some(mut sandbox) = sandboxes.lock_any(&id).await? else { return Ok(()) };
        // A creation holds the lock until it ends, so a sandbox that is still being created here was interrupted.
        if sandbox.is_live() && sandbox.due_unix_millis().is_none_or(|due| due > now_millis()) {
            sandboxes.server().index.set(sandboxes.namespace()?.name().as_str(), &sandbox);
            return Ok(());
        }
        match (sandbox.state, sandbox.auto_pause) {
            // Clients see this sandbox as paused. Another tool has paused it, or a server has died during its pause.
            (State::Running, _) if sandbox.is_task_paused().await? => {
                sandbox.pause(PauseMode::FilesAndMemory).await
            }
            (State::Running, Some(mode)) => sandbox.pause(mode).await,
            (State::Running, None) => sandbox.kill("timeout").await,
            (State::Paused { .. }, _) => sandbox.kill("retention").await,
            (State::Creating | State::Killed, _) => sandbox.kill("interruption").await,
        }
    };
    let sandboxes = Sandboxes::new(server, namespace)?;
    sandboxes.detach_within(&sandboxes.quota().expiries, work).await
}
