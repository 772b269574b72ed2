//! PID 1 in the guest: mounts the images, runs the containers, and carries their streams.
//!
//! It has one thread and runs no other program. In a freshly restored guest every page touched
//! is a fault on the host, and with one thread a forked child may run ordinary Rust.

mod agent;
mod bake;
mod boot;
mod cgroup;
mod child;
mod clerk;
mod container;
mod disks;
mod gates;
mod helper;
mod link;
mod memory;
mod mounts;
mod network;
mod peaks;
mod process;
mod root;
mod scratch;
mod shares;
mod streams;
mod swap;
mod sys;
mod view;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: sys::Zeroing = sys::Zeroing;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("smolder-agent {} runs only as PID 1 of a guest", env!("CARGO_PKG_VERSION"));
        return ExitCode::FAILURE;
    }
    let Err(error) = boot::prepare().and_then(|network| agent::Agent::connect(network)?.run());
    // The kernel then panics and Firecracker exits, and the shim reports the console's last lines.
    log(&format!("{error:#}"));
    ExitCode::FAILURE
}

/// Goes through the kernel's log, which needs no interrupt: the UART may raise none after a restore.
fn log(message: &str) {
    if std::fs::write("/dev/kmsg", format!("<2>smolder-agent: {message}\n")).is_err() {
        eprintln!("smolder-agent: {message}");
    }
}
