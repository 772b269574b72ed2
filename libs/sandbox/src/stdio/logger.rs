//! A `binary://` logger: a program that receives a process's stdout and stderr on its descriptors 3 and 4,
//! and closes its descriptor 5 when it is ready.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use crate::host::pass_from_3;
use crate::id::TaskId;

/// How long a logger may take to exit. containerd's runc shim allows the same time.
const EXIT_TIMEOUT: Duration = Duration::from_secs(12);

/// A running logger. Dropping it kills the program.
pub struct Logger(Child);

impl Logger {
    /// Starts `program` for `task`, and returns it with the pipes for stdout and stderr.
    ///
    /// `query` is the query of the logger's URL, which becomes its arguments. `must_confirm` is for a
    /// `binary-v2` logger, which writes a byte to say that it is ready.
    pub async fn start(
        program: &Path,
        query: &str,
        must_confirm: bool,
        task: &TaskId,
    ) -> io::Result<(Self, [pipe::Sender; 2])> {
        let (stdout, child_stdout) = pipe::pipe()?;
        let (stderr, child_stderr) = pipe::pipe()?;
        let (child_ready, mut ready) = pipe::pipe()?;
        let mut command = Command::new(program);
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            command.args([&*key, &*value]);
        }
        command.env_clear().env("CONTAINER_ID", &task.id).env("CONTAINER_NAMESPACE", &task.namespace);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let child_fds = [
            child_stdout.into_blocking_fd()?,
            child_stderr.into_blocking_fd()?,
            child_ready.into_blocking_fd()?,
        ];
        pass_from_3(&mut command, child_fds)?;
        let child = command.spawn()?;
        // The command holds the child's end of `ready`, which must be closed here for the read to end.
        drop(command);
        if ready.read(&mut [0]).await? == 0 && must_confirm {
            return Err(io::Error::other("the logger ended before it was ready"));
        }
        Ok((Self(child), [stdout, stderr]))
    }

    /// Waits for the logger to write what it was given and exit. Its pipes must have been closed. A logger that
    /// takes too long is sent SIGTERM, and later SIGKILL.
    pub async fn finish(mut self) {
        if tokio::time::timeout(EXIT_TIMEOUT, self.0.wait()).await.is_err()
            && let Some(pid) = self.0.id().and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            let _ = kill_process(pid, Signal::TERM);
            tokio::spawn(async move { tokio::time::timeout(EXIT_TIMEOUT, self.0.wait()).await.map(drop) });
        }
    }
}
