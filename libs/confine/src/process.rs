//! A parser process, as its caller sees it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::confinement::Access;
use crate::entry::{Job, PROCESS_NAME};
use crate::fd::{self, Fd};
use crate::message::{Header, Request, receive_reply};

/// With the default size of a pipe, the two processes would have to take turns every 64 KiB.
const PIPE_BYTES: usize = 1 << 20;

/// A running parser process whose function returns a `T`. Dropping this kills the process.
pub struct Process<T> {
    child: Child,
    socket: UnixStream,
    result: PhantomData<fn() -> T>,
}

/// What a parser process writes. If the parser fails, the read that follows its last byte returns the error.
pub struct Output {
    pipe: File,
    process: Option<Process<()>>,
}

/// Calls `function` in a parser process, and returns its result. An error keeps only its message and, in the usual cases, its kind.
pub fn run<A, T>(access: Access, arguments: A, function: fn(A) -> io::Result<T>) -> io::Result<T>
where
    A: Serialize + DeserializeOwned,
    T: Serialize + DeserializeOwned,
{
    start(access, arguments, function)?.wait()
}

/// Does what [`run`] does, but returns at once. The process is killed if the calling thread ends.
pub fn start<A, T>(access: Access, arguments: A, function: fn(A) -> io::Result<T>) -> io::Result<Process<T>>
where
    A: Serialize + DeserializeOwned,
    T: Serialize + DeserializeOwned,
{
    Process::start(Header { job: Job::new(function), access, dies_with: Some(std::process::id()) }, arguments)
}

/// Calls `function` in a parser process, with `arguments` and a pipe to write to. Any thread may read the result.
pub fn stream<A>(access: Access, arguments: A, function: fn((A, Fd)) -> io::Result<()>) -> io::Result<Output>
where
    A: Serialize + DeserializeOwned,
{
    let (pipe, writer) = pipe()?;
    let header = Header { job: Job::new(function), access, dies_with: None };
    Ok(Output { pipe, process: Some(Process::start(header, (arguments, Fd::from(writer)))?) })
}

/// Returns the reading end and the writing end of a pipe that suits much data.
pub fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    // A smaller pipe is only slower.
    let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
    Ok((reader.into(), writer.into()))
}

/// Returns whether `pid` is a parser process that this process has started.
pub fn is_own_process(pid: u32) -> bool {
    own_processes().contains(&pid)
}

fn own_processes() -> MutexGuard<'static, BTreeSet<u32>> {
    static PIDS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    PIDS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: DeserializeOwned> Process<T> {
    fn start(header: Header, arguments: impl Serialize) -> io::Result<Self> {
        let (arguments, mut files) = fd::encode(&arguments)?;
        if header.access == Access::WriteDirectories {
            files = files.into_iter().map(fd::protect).collect::<io::Result<_>>()?;
        }
        let (socket, child_socket) = UnixStream::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0(OsStr::from_bytes(PROCESS_NAME.to_bytes()))
            .env_clear()
            .stdin(OwnedFd::from(child_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        own_processes().insert(child.id());
        let process = Self { child, socket, result: PhantomData };
        Request { header, arguments, files }.send(&process.socket)?;
        Ok(process)
    }

    /// Waits for the function's result.
    pub fn wait(mut self) -> io::Result<T> {
        receive_reply(&self.socket).unwrap_or_else(|| {
            self.child.kill()?;
            Err(io::Error::other(format!(
                "the parser process has ended without a result ({})",
                self.child.wait()?
            )))
        })
    }
}

impl<T> Drop for Process<T> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        own_processes().remove(&self.child.id());
    }
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.pipe.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            self.process.take().map(Process::wait).transpose()?;
        }
        Ok(length)
    }
}
