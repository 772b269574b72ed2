//! `containerd-shim-smolder-v2`: runs one container, or one pod, in a Firecracker microVM.
//!
//! The sandbox itself is in `smolder_sandbox`. This program only adapts it to its clients.
//!
//! | Module | Job |
//! |---|---|
//! | [`shim`] | The commands with which containerd starts a shim and cleans up after one |
//! | [`frontend`] | What the sandbox needs from containerd and from this program |
//! | [`task`] | containerd's Task service, and the events that go with it |
//! | [`control`] | The control API, for `smolder` and other programs |
//! | [`metrics`] | cgroup files as containerd's metrics |
//! | [`logging`] | The shim's lines in containerd's log |

mod control;
mod frontend;
mod logging;
mod metrics;
mod shim;
mod task;

use smolder_config::names::RUNTIME;
use smolder_sandbox::file_server;

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("-v" | "--version") => println!("containerd-shim-smolder-v2 {}", env!("CARGO_PKG_VERSION")),
        Some(file_server::COMMAND) => {
            if let Err(error) = file_server::run() {
                eprintln!("{error}");
                std::process::exit(1);
            }
        }
        Some("build-template") => {
            if let Err(error) = build_template() {
                eprintln!("{error}");
                std::process::exit(1);
            }
        }
        _ => serve_containerd(),
    }
}

/// `smolder-template.service` runs this.
#[tokio::main(flavor = "current_thread")]
async fn build_template() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    let unit = std::env::args().nth(2).ok_or("build-template needs the name of containerd's unit")?;
    let config = smolder_config::Config::load()?;
    Ok(tokio::task::LocalSet::new()
        .run_until(smolder_sandbox::build_default_template(&config, &unit))
        .await?)
}

#[tokio::main(flavor = "current_thread")]
async fn serve_containerd() {
    // Any panic ends the whole shim. A shim that had lost one of its async tasks would hang its callers, whereas
    // containerd cleans up after a dead shim.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::abort();
    }));
    // The reaper of `containerd_shim` would take the exit statuses of the sandbox's child processes.
    let config = containerd_shim::Config { no_reaper: true, no_sub_reaper: true, ..Default::default() };
    tokio::task::LocalSet::new().run_until(containerd_shim::run::<shim::Shim>(RUNTIME, Some(config))).await;
}
