//! One transfer process.

use std::io;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};

use crate::error::{Context, Error, Result};
use crate::text::printable;

/// A transfer process. It exits by itself when this is dropped, because its stdin then closes.
pub struct Transfer {
    child: Child,
    pub stdin: ChildStdin,
    pub stdout: Lines<BufReader<ChildStdout>>,
    stderr: ChildStderr,
}

impl Transfer {
    pub fn start(mut command: Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.context("run `smolder transfer`")?;
        Ok(Self {
            stdin: child.stdin.take().expect("it is piped"),
            stdout: BufReader::new(child.stdout.take().expect("it is piped")).lines(),
            stderr: child.stderr.take().expect("it is piped"),
            child,
        })
    }

    /// Waits for the process to exit, and returns the error that it has reported.
    pub async fn finish(&mut self) -> Result<()> {
        let mut message = Vec::new();
        self.stderr.read_to_end(&mut message).await.context("read from `smolder transfer`")?;
        let status = self.child.wait().await.context("wait for `smolder transfer`")?;
        let message = String::from_utf8_lossy(&message);
        let message = printable(message.trim().trim_start_matches("smolder: "));
        match (status.success(), message.is_empty()) {
            (true, true) => {}
            (true, false) => tracing::warn!("{message}"),
            (false, true) => {
                return Err(Error::Store(io::Error::other(format!("`smolder transfer` ended ({status})"))));
            }
            (false, false) => return Err(Error::Store(io::Error::other(message))),
        }
        Ok(())
    }

    /// Kills the process, and waits until it can change no file any more.
    pub async fn end(mut self) {
        let _ = self.child.kill().await;
    }
}
