//! The commands with which containerd starts a shim, and cleans up after one that has ended.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use containerd_shim::api::DeleteResponse;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::types::introspection::RuntimeInfo;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{ExitSignal, Flags, StartOpts};
use smolder_config::Config;
use smolder_sandbox::{Handle, KILLED, Leftovers, TaskId};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::frontend::ShimFrontend;
use crate::task::{EventPublisher, TaskService};
use crate::{control, logging};

/// This file in the bundle has the address of the shim's socket. `containerd_shim` removes that socket when the shim
/// ends normally.
const ADDRESS: &str = "address";

pub struct Shim {
    task: TaskId,
    bundle: PathBuf,
    socket: String,
    exit: Arc<ExitSignal>,
}

fn failed(error: impl ToString) -> containerd_shim::Error {
    containerd_shim::Error::Other(error.to_string())
}

fn socket_path(address: &str) -> &str {
    address.trim_start_matches("unix://")
}

/// Waits until no shim serves `address` any more, or until that has taken too long.
///
/// Such a shim is one that containerd gave up on in the middle of a Create, and has told to shut down.
/// `containerd_shim` would otherwise hand the new task to that shim.
async fn wait_for_previous_shim(address: &str) {
    let Ok(mut socket) = UnixStream::connect(socket_path(address)).await else { return };
    let Ok(config) = Config::load() else { return };
    let _ = tokio::time::timeout(config.timeouts.boot.0, socket.read(&mut [0])).await;
}

impl Shim {
    /// Releases what a killed shim has left, and reports what the container has lost.
    fn release_leftovers(&self) -> containerd_shim::Result<()> {
        let outcome = match smolder_sandbox::release_leftovers(&self.bundle).map_err(failed)? {
            Leftovers::None => return Ok(()),
            Leftovers::SuspendedGuest => "its next start continues where it slept",
            Leftovers::RunningGuest => "what it wrote to its own filesystem since the last save is lost",
        };
        if let Ok(address) = std::fs::read_to_string(self.bundle.join(ADDRESS)) {
            let _ = std::fs::remove_file(socket_path(&address));
        }
        // containerd puts this in its log.
        eprintln!("the shim of {} was killed, and its task with it; {outcome}", self.task.id);
        Ok(())
    }
}

#[async_trait::async_trait]
impl containerd_shim::Shim for Shim {
    type T = TaskService;

    async fn new(_: &str, flags: &Flags, _: &mut containerd_shim::Config) -> Self {
        Self {
            task: TaskId { namespace: flags.namespace.clone(), id: flags.id.clone() },
            bundle: flags.bundle.clone().into(),
            socket: flags.socket.clone(),
            exit: Arc::default(),
        }
    }

    /// Lists the mount option `rro`, because kubelet offers `recursiveReadOnly` only for a runtime that does.
    fn runtime_info(name: &str, _: Option<&Any>) -> containerd_shim::Result<RuntimeInfo> {
        let features = Any {
            type_url: "types.containerd.io/opencontainers/runtime-spec/1/features/Features".into(),
            value: br#"{"mountOptions": ["rro"]}"#.into(),
            ..Any::default()
        };
        Ok(RuntimeInfo { name: name.into(), features: Some(features).into(), ..RuntimeInfo::default() })
    }

    async fn start_shim(&mut self, options: StartOpts) -> containerd_shim::Result<String> {
        wait_for_previous_shim(&options.socket_address(&self.task.id)).await;
        let address = containerd_shim::spawn(options, &self.task.id, Vec::new()).await?;
        std::fs::write(ADDRESS, &address).map_err(failed)?;
        Ok(address)
    }

    /// containerd runs this after every shim. It has work to do only after a shim that was killed.
    async fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        // This comes first, because containerd lets kubelet delete the pod while this command still runs.
        if let Err(error) = smolder_sandbox::move_directories_of_crashed_pod(&self.bundle) {
            eprintln!("{error}");
        }
        self.release_leftovers()?;
        smolder_sandbox::run_pending_poststop_hooks(&self.task.id, &self.bundle).await;
        if let Ok(config) = Config::load() {
            let _ = std::fs::remove_file(control::socket_path(&config, &self.task));
            if let Err(error) = smolder_sandbox::release_converted_root(&config, &self.bundle) {
                eprintln!("{error}");
            }
        }
        // The response is written here, because `containerd_shim` would write it without flushing it.
        let exited_at = Some(SystemTime::now().into()).into();
        let response = DeleteResponse { exit_status: KILLED, exited_at, ..Default::default() };
        let mut stdout = std::io::stdout();
        stdout.write_all(&response.write_to_bytes()?).and_then(|()| stdout.flush()).map_err(failed)?;
        std::process::exit(0)
    }

    /// Waits until the sandbox has been shut down, and removes the shim's socket.
    ///
    /// `containerd_shim` finds the socket through the bundle, which is gone by then if containerd gave up on a
    /// Create. A later shim for the same name may have replaced the socket, so it is removed only if it is still
    /// this shim's.
    async fn wait(&mut self) {
        let socket = socket_path(&self.socket);
        let inode = || std::fs::metadata(socket).map(|metadata| metadata.ino()).ok();
        let own_inode = inode();
        self.exit.wait().await;
        if inode() == own_inode {
            let _ = std::fs::remove_file(socket);
        }
    }

    async fn create_task_service(&self, publisher: RemotePublisher) -> Self::T {
        logging::init(self.task.clone());
        let events = EventPublisher::start(&publisher.address, &self.task.namespace);
        let (sandbox, inbox) = Handle::new();
        let service = TaskService::new(self.task.id.clone(), sandbox.clone(), events.clone());
        let task = self.task.clone();
        let exit = Arc::clone(&self.exit);
        tokio::task::spawn_local(async move {
            let frontend = ShimFrontend::new(task.clone(), sandbox, events.clone());
            smolder_sandbox::run(task, inbox, Rc::new(frontend)).await;
            events.flush().await;
            exit.signal();
        });
        service
    }
}
