//! containerd's Task service. Each call either reads the sandbox's status or sends the sandbox a request.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use containerd_shim::protos::api::*;
use containerd_shim::protos::protobuf::{Message, MessageField};
use containerd_shim::protos::shim::oci::{CheckpointOptions, ProcessDetails};
use containerd_shim::protos::shim_async::Task;
use containerd_shim::protos::ttrpc::Result;
use containerd_shim::protos::ttrpc::r#async::TtrpcContext as Context;
use smolder_sandbox::{
    CheckpointKind, ContainerId, Error, Handle, Phase, ProcessId, ProcessRequest, ProcessState,
    ProcessStatus, Request, Response, StatsScope, Stdio, client_pid,
};
use tokio::task::AbortHandle;

use super::convert::{any, create_request, exit_fields, from_json, process_id, status};
use super::events::EventPublisher;
use crate::metrics;

/// How long Pids and Stats wait for a guest before they answer with the last known statistics. After a restart,
/// containerd treats a shim as leaked if Pids takes five seconds. containerd also collects a node's statistics one
/// task after another, so one slow answer delays them all.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(3);
const BUNDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SIGNAL: i32 = 64;

pub struct TaskService {
    /// The ID of the sandbox container.
    id: String,
    sandbox: Handle,
    events: EventPublisher,
    /// Runs until the first Create.
    bundle_watch: AbortHandle,
}

/// Shuts the shim down if containerd deletes the bundle, which is the working directory. When a client leaves while
/// the shim starts, containerd does that without ever connecting.
async fn shut_down_without_bundle(sandbox: Handle) {
    while std::env::current_dir().is_ok() {
        tokio::time::sleep(BUNDLE_CHECK_INTERVAL).await;
    }
    let _ = sandbox.call(Request::Shutdown).await;
}

impl TaskService {
    pub fn new(id: String, sandbox: Handle, events: EventPublisher) -> Self {
        let bundle_watch = tokio::spawn(shut_down_without_bundle(sandbox.clone())).abort_handle();
        Self { id, sandbox, events, bundle_watch }
    }

    fn container(&self, id: &str) -> Handle {
        self.sandbox.for_container(if id == self.id {
            ContainerId::Sandbox
        } else {
            ContainerId::Pod(id.into())
        })
    }

    async fn call(&self, id: &str, request: Request) -> Result<Empty> {
        self.container(id).call(request).await.map(|_| Empty::new()).map_err(status)
    }

    async fn call_process(&self, id: &str, exec_id: String, request: ProcessRequest) -> Result<Empty> {
        self.call(id, Request::Process(process_id(exec_id), request)).await
    }

    /// Sends a request about a process, and returns the status that the process has afterwards.
    async fn change_process(
        &self,
        id: &str,
        exec_id: String,
        request: ProcessRequest,
    ) -> Result<ProcessStatus> {
        match self.container(id).call(Request::Process(process_id(exec_id), request)).await.map_err(status)? {
            Response::Process(process) => Ok(process),
            _ => Err(status(Error::finished())),
        }
    }

    fn process_status(&self, id: &str, process: &ProcessId) -> Result<ProcessStatus> {
        Ok(self.container(id).process(process).map_err(status)?.borrow().clone())
    }
}

#[async_trait::async_trait]
impl Task for TaskService {
    async fn create(&self, _: &Context, request: CreateTaskRequest) -> Result<CreateTaskResponse> {
        self.bundle_watch.abort();
        let id = request.id.clone();
        let created = self.container(&id).call(Request::Create(Box::new(create_request(request))));
        // containerd takes an unimplemented Create for a sign of an older Task API. It would try again with that API,
        // lose this message, and fail to shut this shim down.
        created.await.map_err(|error| match error {
            Error::Unsupported(_) => status(Error::invalid(error)),
            error => status(error),
        })?;
        Ok(CreateTaskResponse { pid: self.process_status(&id, &ProcessId::Init)?.pid, ..Default::default() })
    }

    async fn start(&self, _: &Context, request: StartRequest) -> Result<StartResponse> {
        let process = self.change_process(&request.id, request.exec_id, ProcessRequest::Start).await?;
        Ok(StartResponse { pid: process.pid, ..Default::default() })
    }

    async fn exec(&self, _: &Context, request: ExecProcessRequest) -> Result<Empty> {
        let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } = request;
        let stdio = Stdio { stdin, stdout, stderr, terminal };
        self.call_process(&id, exec_id, ProcessRequest::Exec(from_json(&spec, "process spec")?, stdio)).await
    }

    async fn kill(&self, _: &Context, request: KillRequest) -> Result<Empty> {
        let signal = i32::try_from(request.signal).ok().filter(|&signal| signal <= MAX_SIGNAL);
        let signal =
            signal.ok_or_else(|| status(Error::Invalid(format!("there is no signal {}", request.signal))))?;
        let all = request.all && request.exec_id.is_empty();
        self.call_process(&request.id, request.exec_id, ProcessRequest::Kill { signal, all }).await
    }

    async fn resize_pty(&self, _: &Context, request: ResizePtyRequest) -> Result<Empty> {
        let cells = |count: u32| {
            u16::try_from(count).map_err(|_| status(Error::invalid("the terminal is too large")))
        };
        let resize = ProcessRequest::Resize { columns: cells(request.width)?, rows: cells(request.height)? };
        self.call_process(&request.id, request.exec_id, resize).await
    }

    async fn close_io(&self, _: &Context, request: CloseIORequest) -> Result<Empty> {
        self.call_process(&request.id, request.exec_id, ProcessRequest::CloseStdin).await
    }

    async fn update(&self, _: &Context, request: UpdateTaskRequest) -> Result<Empty> {
        self.call(&request.id, Request::Update(from_json(&request.resources, "resources")?)).await
    }

    async fn pause(&self, _: &Context, request: PauseRequest) -> Result<Empty> {
        self.call(&request.id, Request::Pause).await
    }

    async fn resume(&self, _: &Context, request: ResumeRequest) -> Result<Empty> {
        self.call(&request.id, Request::Resume).await
    }

    async fn checkpoint(&self, _: &Context, request: CheckpointTaskRequest) -> Result<Empty> {
        // Clients send runc's options to every runtime. Only `exit` applies here, and the others are for CRIU.
        let options =
            Some(&*request.options).filter(|any| any.type_url.ends_with("runc.v1.CheckpointOptions"));
        let options = options.map(|any| CheckpointOptions::parse_from_bytes(&any.value)).transpose();
        let exits =
            options.map_err(|error| status(Error::invalid(error)))?.is_some_and(|options| options.exit);
        if !Path::new(&request.path).is_absolute() {
            return Err(status(Error::Invalid(format!(
                "the checkpoint's path {:?} is not absolute",
                request.path
            ))));
        }
        self.call(&request.id, Request::Checkpoint(CheckpointKind::Archive(request.path.into()))).await?;
        if exits {
            let kill = ProcessRequest::Kill { signal: libc::SIGKILL, all: false };
            self.call(&request.id, Request::Process(ProcessId::Init, kill)).await?;
        }
        Ok(Empty::new())
    }

    /// This goes to the sandbox even if the status shows no such task, because containerd cancels a Create this way.
    async fn delete(&self, _: &Context, request: DeleteRequest) -> Result<DeleteResponse> {
        let process = self.change_process(&request.id, request.exec_id, ProcessRequest::Delete).await?;
        let (exit_status, exited_at) = exit_fields(process.state);
        Ok(DeleteResponse { pid: process.pid, exit_status, exited_at, ..Default::default() })
    }

    async fn shutdown(&self, _: &Context, _: ShutdownRequest) -> Result<Empty> {
        // The request is sent first, so that it takes effect even if containerd stops waiting.
        let answered = self.sandbox.call(Request::Shutdown);
        if self.sandbox.status().containers.is_empty() {
            self.events.flush().await;
        }
        answered.await.map(|_| Empty::new()).map_err(status)
    }

    async fn state(&self, _: &Context, request: StateRequest) -> Result<StateResponse> {
        let container = self.container(&request.id);
        let process = self.process_status(&request.id, &process_id(request.exec_id.clone()))?;
        let state = match (process.state, container.status().phase) {
            (ProcessState::Created, _) => Status::CREATED,
            (ProcessState::Stopped(_), _) => Status::STOPPED,
            (ProcessState::Running, Phase::Pausing) => Status::PAUSING,
            (ProcessState::Running, Phase::Paused) => Status::PAUSED,
            (ProcessState::Running, _) => Status::RUNNING,
        };
        let (exit_status, exited_at) = exit_fields(process.state);
        let Stdio { stdin, stdout, stderr, terminal } = process.stdio;
        Ok(StateResponse {
            id: if request.exec_id.is_empty() { request.id } else { request.exec_id.clone() },
            exec_id: request.exec_id,
            bundle: container.container_status(|container| container.bundle.clone()).map_err(status)?,
            pid: process.pid,
            status: state.into(),
            stdin,
            stdout,
            stderr,
            terminal,
            exit_status,
            exited_at,
            ..Default::default()
        })
    }

    async fn wait(&self, _: &Context, request: WaitRequest) -> Result<WaitResponse> {
        let mut process =
            self.container(&request.id).process(&process_id(request.exec_id)).map_err(status)?;
        let stopped = process.wait_for(|process| matches!(process.state, ProcessState::Stopped(_))).await;
        let (exit_status, exited_at) = exit_fields(stopped.map_err(|_| status(Error::finished()))?.state);
        Ok(WaitResponse { exit_status, exited_at, ..Default::default() })
    }

    async fn pids(&self, _: &Context, request: PidsRequest) -> Result<PidsResponse> {
        let handle = self.container(&request.id);
        let init = self.process_status(&request.id, &ProcessId::Init)?;
        let _ = tokio::time::timeout(REFRESH_TIMEOUT, handle.call(Request::Refresh(StatsScope::Pids))).await;
        let container = handle.container_status(Clone::clone).map_err(status)?;
        let mut exec_ids = HashMap::new();
        for (id, process) in &container.processes {
            if let ProcessId::Exec(exec_id) = id {
                exec_ids.insert(process.borrow().pid, exec_id);
            }
        }
        let describe = |pid| {
            let details =
                |exec_id: &&String| ProcessDetails { exec_id: (*exec_id).clone(), ..Default::default() };
            ProcessInfo {
                pid,
                info: exec_ids.get(&pid).map(|id| any(&details(id))).into(),
                ..Default::default()
            }
        };
        let others =
            container.guest_pids.iter().filter(|&&pid| pid != init.guest_pid).map(|&pid| client_pid(pid));
        // Even a stopped task lists its own PID, because containerd discards a shim that lists none, and the exit
        // status with it.
        let processes = std::iter::once(init.pid).chain(others).map(describe).collect();
        Ok(PidsResponse { processes, ..Default::default() })
    }

    async fn stats(&self, _: &Context, request: StatsRequest) -> Result<StatsResponse> {
        let handle = self.container(&request.id);
        let has_stats =
            handle.container_status(|container| !container.cgroup_files.is_empty()).map_err(status)?;
        let refreshed = handle.call(Request::Refresh(StatsScope::Metrics));
        // With no earlier statistics to fall back on, the call must wait for the guest, or the answer would be all
        // zeros.
        if has_stats {
            let _ = tokio::time::timeout(REFRESH_TIMEOUT, refreshed).await;
        } else {
            refreshed.await.map_err(status)?;
        }
        let metrics =
            handle.container_status(|container| metrics::parse(&container.cgroup_files)).map_err(status)?;
        Ok(StatsResponse { stats: MessageField::some(any(&metrics)), ..Default::default() })
    }

    async fn connect(&self, _: &Context, request: ConnectRequest) -> Result<ConnectResponse> {
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.process_status(&request.id, &ProcessId::Init).map_or(0, |init| init.pid),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }
}
