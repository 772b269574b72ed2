//! Opens the FIFOs, files and loggers that a client names for a process's standard streams.

mod logger;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use smolder_proto::Stream;
use tokio::net::unix::pipe;

pub(crate) use self::logger::Logger;
use crate::agent::Sink;
use crate::error::{Context, Error, Result};
use crate::id::TaskId;
use crate::task::blocking;

/// How long a client may take to open its end of an output FIFO.
const FIFO_READER_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a process's standard streams go. An empty name leaves that stream unconnected.
#[derive(Clone, Debug, Default)]
pub struct Stdio {
    /// The path of a FIFO.
    pub stdin: String,
    /// The path of a FIFO, or a `fifo://`, `file://`, `binary://` or `binary-v2://` URL.
    pub stdout: String,
    /// A path or URL, as for `stdout`.
    pub stderr: String,
    /// Whether the process has a terminal. All of its output then goes to `stdout`.
    pub terminal: bool,
}

/// A process's opened outputs.
pub(crate) struct Outputs {
    pub sinks: Vec<(Stream, Sink)>,
    pub logger: Option<Logger>,
    pub fifos: HeldFifos,
}

/// The sandbox's own read ends of a process's output FIFOs. While they are open, output waits for a client that
/// has detached or is restarting, and is not lost.
#[derive(Default)]
pub(crate) struct HeldFifos(Vec<File>);

/// A process's opened stdin FIFO.
pub(crate) struct Stdin {
    pub reader: pipe::Receiver,
    /// This writer keeps the FIFO from reaching its end while clients come and go. Only CloseIO closes it.
    pub writer: pipe::Sender,
}

fn open_reader(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Opens a FIFO for writing, which fails if the FIFO has no reader.
fn open_writer(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl HeldFifos {
    /// Returns whether a client is reading any of the FIFOs.
    ///
    /// To find out, each held reader is closed for a moment. No output is written in that moment, since the
    /// sandbox has only one thread.
    pub fn have_a_client(&mut self) -> bool {
        let path_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut has_client = false;
        for held in &mut self.0 {
            let Ok(writer) = open_writer(path_of(held)) else { continue };
            let Ok(placeholder) = writer.try_clone() else { continue };
            *held = placeholder;
            has_client |= open_writer(path_of(&writer)).is_ok();
            *held = open_reader(path_of(&writer)).unwrap_or(writer);
        }
        has_client
    }

    async fn open(&mut self, path: PathBuf) -> io::Result<Sink> {
        let probe = pipe::OpenOptions::new().open_sender(&path);
        let mut awaited = None;
        // A client opens its end in the background. If a short process had closed the FIFO by then, the client
        // would wait for ever.
        if probe.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENXIO)) {
            let path = path.clone();
            let opened = blocking(move || File::options().write(true).open(path));
            awaited = tokio::time::timeout(FIFO_READER_TIMEOUT, opened).await.ok();
        }
        self.0.push(open_reader(&path)?);
        let sender = pipe::OpenOptions::new().open_sender(&path)?;
        // The earlier writers are closed last, or the client would see the stream end.
        drop((probe, awaited));
        Ok(Box::new(sender))
    }
}

impl Stdio {
    /// Returns the streams that are connected, with their names. With a terminal, stderr is left out, since
    /// clients name a FIFO for it that may not exist.
    pub(crate) fn streams(&self) -> impl Iterator<Item = (Stream, &str)> {
        let stderr = if self.terminal { "" } else { &self.stderr };
        let all = [(Stream::Stdin, &*self.stdin), (Stream::Stdout, &*self.stdout), (Stream::Stderr, stderr)];
        all.into_iter()
            .filter(|&(stream, name)| !name.is_empty() || (self.terminal && stream == Stream::Stdout))
    }

    /// Opens stdout and stderr. If stdout names a logger, the logger takes both, whatever stderr names.
    pub(crate) async fn open_outputs(&self, task: &TaskId) -> Result<Outputs> {
        let streams = self.streams().filter(|&(stream, _)| stream != Stream::Stdin);
        let mut outputs = Outputs { sinks: Vec::new(), logger: None, fifos: HeldFifos::default() };
        if let Some((scheme @ ("binary" | "binary-v2"), rest)) = self.stdout.split_once("://") {
            let (program, query) = rest.split_once('?').unwrap_or((rest, ""));
            let program = decode_path(program);
            let started = Logger::start(&program, query, scheme == "binary-v2", task).await;
            let (logger, pipes) = started.context(format_args!("start the logger {program:?}"))?;
            outputs.logger = Some(logger);
            for ((stream, _), pipe) in streams.zip(pipes) {
                outputs.sinks.push((stream, Box::new(pipe)));
            }
            return Ok(outputs);
        }
        for (stream, name) in streams {
            outputs.sinks.push((stream, open_sink(name, &mut outputs.fifos).await?));
        }
        Ok(outputs)
    }

    /// Opens stdin, if it is connected.
    ///
    /// This must wait until Start. A client begins to copy its input when the FIFO opens, and `ctr` is not ready
    /// to send CloseIO before Start.
    pub(crate) fn open_stdin(&self) -> Result<Option<Stdin>> {
        if self.stdin.is_empty() {
            return Ok(None);
        }
        let options = pipe::OpenOptions::new();
        let open = || -> io::Result<Stdin> {
            Ok(Stdin {
                reader: options.open_receiver(&self.stdin)?,
                writer: options.open_sender(&self.stdin)?,
            })
        };
        open().map(Some).context(format_args!("open {:?}", self.stdin))
    }
}

fn decode_path(encoded: &str) -> PathBuf {
    OsString::from_vec(percent_encoding::percent_decode_str(encoded).collect()).into()
}

async fn open_sink(name: &str, fifos: &mut HeldFifos) -> Result<Sink> {
    let opened = match name.split_once("://") {
        None if name.is_empty() => return Ok(Box::new(tokio::io::sink())),
        None => fifos.open(name.into()).await,
        Some(("fifo", encoded)) => fifos.open(decode_path(encoded)).await,
        Some(("file", encoded)) => open_log_file(decode_path(encoded)).await,
        Some((scheme, _)) => {
            return Err(Error::Unsupported(format!(
                "logging to {scheme}://; use a FIFO, file:// or binary://"
            )));
        }
    };
    opened.context(format_args!("open {name:?}"))
}

async fn open_log_file(path: PathBuf) -> io::Result<Sink> {
    let file = blocking(move || {
        path.parent().map(fs::create_dir_all).transpose()?;
        File::options().append(true).create(true).mode(0o644).open(path)
    });
    Ok(Box::new(tokio::fs::File::from_std(file.await?)))
}
