//! The start of a parser process.
//!
//! A constructor takes the process over before `main`, so every program that links this crate can be its own parser process. That
//! includes test programs. The request names the function by its offset in the executable, which is the same in both processes.
#![expect(unsafe_code, reason = "a constructor and a function's address have no safe form")]

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::message::{Request, send_reply};
use crate::{confinement, fd};

/// The name of a parser process, which is also its only argument.
pub const PROCESS_NAME: &CStr = c"smolder-parser";

/// An instance of [`call`].
type Caller = unsafe fn(*const (), &[u8], Vec<File>, &UnixStream) -> io::Result<()>;

/// A function to run, and the instance of [`call`] for its types. Each is an offset from [`serve`].
#[derive(Serialize, Deserialize)]
pub struct Job {
    function: usize,
    caller: usize,
}

impl Job {
    pub fn new<A: DeserializeOwned, T: Serialize>(function: fn(A) -> io::Result<T>) -> Self {
        let offset_of = |code: *const ()| code.addr().wrapping_sub((serve as *const ()).addr());
        Self {
            function: offset_of(function as *const ()),
            caller: offset_of(call::<A, T> as Caller as *const ()),
        }
    }

    fn run(&self, arguments: &[u8], files: Vec<File>, socket: &UnixStream) -> io::Result<()> {
        let code_at = |offset| (serve as *const ()).wrapping_byte_add(offset);
        // SAFETY: `Job::new` took both offsets in this same executable, and chose the caller for the function's types.
        unsafe {
            let caller = std::mem::transmute::<*const (), Caller>(code_at(self.caller));
            caller(code_at(self.function), arguments, files, socket)
        }
    }
}

/// Decodes the arguments, calls `function` with them, and sends its result.
///
/// # Safety
///
/// `function` must be a `fn(A) -> io::Result<T>`.
unsafe fn call<A: DeserializeOwned, T: Serialize>(
    function: *const (),
    arguments: &[u8],
    files: Vec<File>,
    socket: &UnixStream,
) -> io::Result<()> {
    // SAFETY: the caller vouches for the type.
    let function = unsafe { std::mem::transmute::<*const (), fn(A) -> io::Result<T>>(function) };
    send_reply(socket, fd::decode(arguments, files).and_then(function))
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, *const *const c_char) = take_over_if_parser;

/// # Safety
///
/// The arguments must be those of `main`, which glibc also gives to each constructor.
unsafe extern "C" fn take_over_if_parser(count: c_int, arguments: *const *const c_char) {
    // SAFETY: a count of 1 means that there is one valid string.
    if count != 1 || unsafe { CStr::from_ptr(*arguments) } != PROCESS_NAME {
        return;
    }
    // SAFETY: nothing owns a descriptor yet, and stdin is the socket that the caller has made.
    let socket = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        Box::leak(Box::new(UnixStream::from_raw_fd(0)))
    };
    if let Err(error) = serve(socket) {
        let _ = send_reply(socket, Err::<(), _>(error));
    }
    exit()
}

fn serve(socket: &'static UnixStream) -> io::Result<()> {
    std::panic::set_hook(Box::new(move |panic| {
        let _ = send_reply(socket, Err::<(), _>(io::Error::other(format!("the parser process {panic}"))));
        exit()
    }));
    let Request { header, arguments, files } = Request::receive(socket)?;
    confinement::enter(header.access, header.dies_with)
        .map_err(|error| io::Error::other(format!("cannot confine the parser process: {error}")))?;
    header.job.run(&arguments, files, socket)
}

fn exit() -> ! {
    // SAFETY: `_exit` runs no more of the program's code.
    unsafe { libc::_exit(0) }
}
