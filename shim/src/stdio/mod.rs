//! The FIFOs and files that a client names for a process's standard streams.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use smolder_proto::Stream;
use tokio::net::unix::pipe;

pub mod logger;
use self::logger::{Logger, TaskId};
use crate::agent::Sink;
use crate::error::{Context, Error, Result, blocking};

#[derive(Clone, Debug, Default)]
pub struct Stdio {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// What is at the other end of a process's outputs.
pub struct Readers {
    pub logger: Option<Logger>,
    /// With these open, output waits for a client that has detached or is restarting.
    fifos: Vec<File>,
}

fn open_now(path: impl AsRef<Path>, writes: bool) -> std::io::Result<File> {
    File::options().read(!writes).write(writes).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Readers {
    /// Whether a client has an output open. Nothing is written meanwhile, as the shim has one thread.
    pub fn include_a_client(&mut self) -> bool {
        let mut found = false;
        for ours in &mut self.fifos {
            let by_number = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
            let Ok(writer) = open_now(by_number(ours), true) else { continue };
            let Ok(second_writer) = writer.try_clone() else { continue };
            *ours = second_writer;
            found |= open_now(by_number(&writer), true).is_ok();
            *ours = open_now(by_number(&writer), false).unwrap_or(writer);
        }
        found
    }
}

impl Stdio {
    /// The streams that the shim connects. With a terminal, stderr may be named and not exist.
    pub fn streams(&self) -> impl Iterator<Item = (Stream, &str)> {
        let stderr = if self.terminal { "" } else { &self.stderr };
        let all = [(Stream::Stdin, &*self.stdin), (Stream::Stdout, &*self.stdout), (Stream::Stderr, stderr)];
        all.into_iter()
            .filter(|&(stream, name)| !name.is_empty() || (self.terminal && stream == Stream::Stdout))
    }

    /// A logger takes both streams, whatever stderr names.
    pub async fn open_outputs(&self, name: &TaskId) -> Result<(Vec<(Stream, Sink)>, Readers)> {
        let outputs = self.streams().filter(|&(stream, _)| stream != Stream::Stdin);
        let mut sinks = Vec::new();
        if let Some((scheme @ ("binary" | "binary-v2"), rest)) = self.stdout.split_once("://") {
            let (program, query) = rest.split_once('?').unwrap_or((rest, ""));
            let program = decode(program);
            let started = Logger::start(&program, query, scheme != "binary", name).await;
            let (logger, pipes) = started.context(format_args!("start the logger {program:?}"))?;
            sinks.extend(outputs.zip(pipes).map(|((stream, _), pipe)| (stream, Box::new(pipe) as Sink)));
            return Ok((sinks, Readers { logger: Some(logger), fifos: Vec::new() }));
        }
        let mut fifos = Vec::new();
        for (stream, name) in outputs {
            sinks.push((stream, sink(name, &mut fifos).await?));
        }
        Ok((sinks, Readers { logger: None, fifos }))
    }

    /// The FIFO, and a writer that holds off its end: clients come and go, and only CloseIO closes stdin.
    ///
    /// A client starts to copy when this opens, and `ctr` is ready to send CloseIO only by Start.
    pub fn open_stdin(&self) -> Result<Option<(pipe::Receiver, pipe::Sender)>> {
        if self.stdin.is_empty() {
            return Ok(None);
        }
        let options = pipe::OpenOptions::new();
        let open = || {
            Ok::<_, std::io::Error>((options.open_receiver(&self.stdin)?, options.open_sender(&self.stdin)?))
        };
        open().map(Some).context(format_args!("open {:?}", self.stdin))
    }
}

fn decode(path: &str) -> PathBuf {
    OsString::from_vec(percent_encoding::percent_decode_str(path).collect()).into()
}

async fn sink(name: &str, fifos: &mut Vec<File>) -> Result<Sink> {
    let opened = match name.split_once("://") {
        None if name.is_empty() => return Ok(Box::new(tokio::io::sink())),
        None => fifo(name.into(), fifos).await,
        Some(("fifo", encoded)) => fifo(decode(encoded), fifos).await,
        Some(("file", encoded)) => log_file(&decode(encoded)),
        Some((scheme, _)) => {
            return Err(Error::Unsupported(format!(
                "logging to {scheme}://; use a FIFO, file:// or binary://"
            )));
        }
    };
    opened.context(format_args!("open {name:?}"))
}

async fn fifo(path: PathBuf, readers: &mut Vec<File>) -> std::io::Result<Sink> {
    let probe = pipe::OpenOptions::new().open_sender(&path);
    let mut awaited = None;
    // A client opens its end in the background. Were ours closed by then, it would wait for ever.
    if probe.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENXIO)) {
        let path = path.clone();
        let open = blocking(move || File::options().write(true).open(path));
        awaited = tokio::time::timeout(Duration::from_secs(2), open).await.ok();
    }
    readers.push(open_now(&path, false)?);
    let sender = pipe::OpenOptions::new().open_sender(&path)?;
    // Had these closed first, the client would have seen the stream end.
    drop((probe, awaited));
    Ok(Box::new(sender))
}

fn log_file(path: &Path) -> std::io::Result<Sink> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(Box::new(tokio::fs::File::from_std(File::options().append(true).create(true).mode(0o644).open(path)?)))
}
