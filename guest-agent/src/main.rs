//! The guest agent, PID 1 in the guest. It mounts the images, runs the containers, and relays their streams.
//!
//! The agent has one thread, no async runtime, and runs no helper program. It must stay small because, in a
//! freshly restored guest, the first touch of each page is a fault on the host. Having one thread also lets
//! a forked child run ordinary Rust code.
//!
//! [`boot`] prepares the guest, and [`agent`] is the event loop that serves the shim's requests.

mod agent;
mod bake;
mod boot;
mod cgroup;
mod child;
mod clock;
mod connection;
mod container;
mod container_table;
mod disks;
mod dns;
mod error;
mod fs_worker;
mod gates;
mod helper;
mod kernel_limits;
mod kmsg;
mod memory;
mod memory_blocks;
mod modules;
mod mountinfo;
mod network;
mod overlay;
mod peaks;
mod pending_work;
mod pipe_watchdog;
mod pod_uppers;
mod process;
mod process_table;
mod rootfs;
mod rootfs_proxy;
mod runtime;
mod saves;
mod scratch;
mod shares;
mod spill;
mod staged;
mod streams;
mod swap;
mod sys;
mod system_calls;

use std::convert::Infallible;
use std::process::ExitCode;

use crate::agent::Guest;

#[global_allocator]
static ALLOCATOR: sys::ZeroingAllocator = sys::ZeroingAllocator;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if let [program, .., module] = &arguments[..]
        && program == modules::MODPROBE
    {
        return modprobe(&module.to_string_lossy());
    }
    if std::process::id() != 1 {
        eprintln!("smolder-agent {} runs only as PID 1 of a guest", env!("CARGO_PKG_VERSION"));
        return ExitCode::FAILURE;
    }
    let Err(error) = run();
    // When PID 1 exits, the kernel panics, Firecracker exits, and the shim reports the console's last lines.
    kmsg::log(&format!("{error:#}"));
    ExitCode::FAILURE
}

fn run() -> anyhow::Result<Infallible> {
    let network = boot::prepare()?;
    agent::run(&mut Guest::connect(network)?)
}

/// Does the work of `modprobe`, for the kernel.
fn modprobe(module: &str) -> ExitCode {
    match modules::load(module) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) => kmsg::log(&format!("{error:#}")),
    }
    ExitCode::FAILURE
}
