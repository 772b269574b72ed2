//! A `binary://` logger: a program that gets stdout and stderr as its descriptors 3 and 4, and
//! closes its descriptor 5 when it is ready.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use crate::host::pass_from_3;

/// What containerd's own shim allows.
const GRACE: Duration = Duration::from_secs(12);

pub struct Logger(Child);

/// Whose output it is.
#[derive(Clone)]
pub struct TaskId {
    pub namespace: String,
    pub id: String,
}

impl Logger {
    /// Also returns its stdout and stderr. A `binary-v2` logger `confirms` that it is ready with a byte.
    pub async fn start(
        program: &Path,
        query: &str,
        confirms: bool,
        name: &TaskId,
    ) -> io::Result<(Self, [pipe::Sender; 2])> {
        let [(stdout, its_stdout), (stderr, its_stderr), (its_ready, mut ready)] =
            [pipe::pipe()?, pipe::pipe()?, pipe::pipe()?];
        let mut command = Command::new(program);
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            command.args([&*key, &*value]);
        }
        command.env_clear().env("CONTAINER_ID", &name.id).env("CONTAINER_NAMESPACE", &name.namespace);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        pass_from_3(
            &mut command,
            [its_stdout.into_blocking_fd()?, its_stderr.into_blocking_fd()?, its_ready.into_blocking_fd()?],
        )?;
        let child = command.spawn()?;
        drop(command);
        if ready.read(&mut [0]).await? == 0 && confirms {
            return Err(io::Error::other("the logger ended before it was ready"));
        }
        Ok((Self(child), [stdout, stderr]))
    }

    /// Once its streams have ended, waits until it has written all that it was given.
    pub async fn finish(mut self) {
        if tokio::time::timeout(GRACE, self.0.wait()).await.is_err()
            && let Some(pid) = self.0.id().and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            let _ = kill_process(pid, Signal::TERM);
            tokio::spawn(async move { tokio::time::timeout(GRACE, self.0.wait()).await.map(drop) });
        }
    }
}
