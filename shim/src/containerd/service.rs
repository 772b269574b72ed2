//! The Task service. A call either reads the published state, or sends the sandbox's owner a verb.

use std::time::Duration;

use containerd_shim::protos::api::*;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::protobuf::{Message, MessageField, MessageFull};
use containerd_shim::protos::shim::oci::{CheckpointOptions, ProcessDetails};
use containerd_shim::protos::shim_async::Task;
use containerd_shim::protos::ttrpc::r#async::TtrpcContext as Context;
use containerd_shim::protos::ttrpc::{self, Code};

use super::metrics;
use crate::error::Error;
use crate::sandbox::{Exit, FIRST, Handle, Life, OWN, Phase, Verb, Wish, host_pid};
use crate::stdio::Stdio;

/// After its restart, containerd takes a shim that needs five seconds for Pids to be a leaked one.
const PIDS_PATIENCE: Duration = Duration::from_secs(3);

type Result<T, E = ttrpc::Error> = std::result::Result<T, E>;

pub struct Service {
    pub id: String,
    pub sandbox: Handle,
}

impl From<Error> for ttrpc::Error {
    fn from(error: Error) -> Self {
        let code = error.code();
        // containerd's own errors end in the name of their class, and scripts match on that.
        let class = match code {
            Code::NOT_FOUND => ": not found",
            Code::FAILED_PRECONDITION => ": failed precondition",
            Code::UNIMPLEMENTED => ": not implemented",
            _ => "",
        };
        ttrpc::error::get_rpc_status(code, format!("{error}{class}"))
    }
}

/// containerd's type URLs are bare names.
pub fn any<M: MessageFull>(message: &M) -> Any {
    let value = message.write_to_bytes().expect("proto3 has no required fields");
    Any { type_url: M::descriptor().full_name().into(), value, ..Any::default() }
}

fn json<T: serde::de::DeserializeOwned>(any: &Any, what: &str) -> Result<Box<T>> {
    Ok(serde_json::from_slice(&any.value).map_err(|error| Error::Invalid(format!("bad {what}: {error}")))?)
}

fn exit_fields<T: From<std::time::SystemTime>>(life: Life) -> (u32, MessageField<T>) {
    match life {
        Life::Stopped(Exit { status, at }) => (status, MessageField::some(at.into())),
        Life::Created | Life::Running => (0, MessageField::none()),
    }
}

impl Service {
    fn task(&self, id: &str) -> Handle {
        self.sandbox.of(if id == self.id { OWN } else { id })
    }

    async fn ask(&self, id: &str, verb: Verb) -> Result<Empty> {
        self.task(id).ask(verb).await?;
        Ok(Empty::new())
    }
}

#[async_trait::async_trait]
impl Task for Service {
    async fn create(&self, _: &Context, request: CreateTaskRequest) -> Result<CreateTaskResponse> {
        let task = self.task(&request.id);
        let created = task.ask(Verb::Create(Box::new(request)));
        // To containerd, an unimplemented Create means an older Task API: it would retry with that,
        // lose the message, and fail to shut this shim down.
        created.await.map_err(|error| match error {
            Error::Unsupported(_) => Error::invalid(error),
            error => error,
        })?;
        Ok(CreateTaskResponse { pid: task.process(FIRST)?.borrow().pid, ..Default::default() })
    }

    async fn start(&self, _: &Context, request: StartRequest) -> Result<StartResponse> {
        let process =
            self.task(&request.id).ask(Verb::Start(request.exec_id)).await?.ok_or_else(Error::finished)?;
        Ok(StartResponse { pid: process.pid, ..Default::default() })
    }

    async fn exec(&self, _: &Context, request: ExecProcessRequest) -> Result<Empty> {
        let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } = request;
        let stdio = Stdio { stdin, stdout, stderr, terminal };
        self.ask(&id, Verb::Exec(exec_id, json(&spec, "process spec")?, stdio)).await
    }

    async fn kill(&self, _: &Context, request: KillRequest) -> Result<Empty> {
        let signal = i32::try_from(request.signal).ok().filter(|&signal| signal <= 64);
        let signal =
            signal.ok_or_else(|| Error::Invalid(format!("there is no signal {}", request.signal)))?;
        let all = request.all && request.exec_id == FIRST;
        self.ask(&request.id, Verb::Kill { process: request.exec_id, signal, all }).await
    }

    async fn resize_pty(&self, _: &Context, request: ResizePtyRequest) -> Result<Empty> {
        let cells =
            |count: u32| u16::try_from(count).map_err(|_| Error::invalid("the terminal is too large"));
        let (columns, rows) = (cells(request.width)?, cells(request.height)?);
        self.ask(&request.id, Verb::Resize { process: request.exec_id, columns, rows }).await
    }

    async fn close_io(&self, _: &Context, request: CloseIORequest) -> Result<Empty> {
        self.ask(&request.id, Verb::CloseStdin(request.exec_id)).await
    }

    async fn update(&self, _: &Context, request: UpdateTaskRequest) -> Result<Empty> {
        self.ask(&request.id, Verb::Update(json(&request.resources, "resources")?)).await
    }

    async fn pause(&self, _: &Context, request: PauseRequest) -> Result<Empty> {
        self.ask(&request.id, Verb::Pause).await
    }

    async fn resume(&self, _: &Context, request: ResumeRequest) -> Result<Empty> {
        self.ask(&request.id, Verb::Resume).await
    }

    async fn checkpoint(&self, _: &Context, request: CheckpointTaskRequest) -> Result<Empty> {
        // Clients send runc's options to every runtime. The others among them are for CRIU.
        let options =
            Some(&*request.options).filter(|any| any.type_url.ends_with("runc.v1.CheckpointOptions"));
        let options = options.map(|any| CheckpointOptions::parse_from_bytes(&any.value)).transpose();
        let exits = options.map_err(Error::invalid)?.is_some_and(|options| options.exit);
        if !std::path::Path::new(&request.path).is_absolute() {
            return Err(
                Error::Invalid(format!("the checkpoint's path {:?} is not absolute", request.path)).into()
            );
        }
        self.task(&request.id)
            .fetch(|made| Verb::Checkpoint(Wish::Archive(request.path.into()), made))
            .await?;
        if exits {
            self.ask(&request.id, Verb::Kill { process: FIRST.into(), signal: libc::SIGKILL, all: false })
                .await?;
        }
        Ok(Empty::new())
    }

    async fn delete(&self, _: &Context, request: DeleteRequest) -> Result<DeleteResponse> {
        // It goes to the owner even if there is no task yet: this is how containerd cancels a Create.
        let process =
            self.task(&request.id).ask(Verb::Delete(request.exec_id)).await?.ok_or_else(Error::finished)?;
        let (exit_status, exited_at) = exit_fields(process.life);
        Ok(DeleteResponse { pid: process.pid, exit_status, exited_at, ..Default::default() })
    }

    async fn shutdown(&self, _: &Context, _: ShutdownRequest) -> Result<Empty> {
        self.ask(&self.id, Verb::Shutdown).await
    }

    async fn state(&self, _: &Context, request: StateRequest) -> Result<StateResponse> {
        let task = self.task(&request.id);
        let process = task.process(&request.exec_id)?.borrow().clone();
        let phase = task.published().phase;
        let status = match (process.life, phase) {
            (Life::Created, _) => Status::CREATED,
            (Life::Stopped(_), _) => Status::STOPPED,
            (Life::Running, Phase::Pausing) => Status::PAUSING,
            (Life::Running, Phase::Paused) => Status::PAUSED,
            (Life::Running, _) => Status::RUNNING,
        };
        let (exit_status, exited_at) = exit_fields(process.life);
        let Stdio { stdin, stdout, stderr, terminal } = process.stdio;
        Ok(StateResponse {
            id: if request.exec_id == FIRST { request.id } else { request.exec_id.clone() },
            exec_id: request.exec_id,
            bundle: task.shown(|shown| shown.bundle.clone())?,
            pid: process.pid,
            status: status.into(),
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
        let mut process = self.task(&request.id).process(&request.exec_id)?;
        let stopped = process.wait_for(|process| matches!(process.life, Life::Stopped(_))).await;
        let (exit_status, exited_at) = exit_fields(stopped.map_err(|_| Error::finished())?.life);
        Ok(WaitResponse { exit_status, exited_at, ..Default::default() })
    }

    async fn pids(&self, _: &Context, request: PidsRequest) -> Result<PidsResponse> {
        let task = self.task(&request.id);
        let first = task.process(FIRST)?.borrow().clone();
        // A busy owner or a mute guest leaves the last list that is known.
        let _ = tokio::time::timeout(PIDS_PATIENCE, task.ask(Verb::CountProcesses)).await;
        let published = task.shown(Clone::clone)?;
        let execs = published.processes.iter().filter(|(name, _)| *name != FIRST);
        let execs: std::collections::HashMap<_, _> =
            execs.map(|(name, view)| (view.borrow().pid, name)).collect();
        let others = published.pids.iter().filter(|&&pid| pid != first.guest_pid).map(|&pid| host_pid(pid));
        // Even a stopped task lists its own PID: containerd discards a shim that lists none, and
        // with it the exit status.
        let processes = std::iter::once(first.pid).chain(others).map(|pid| {
            let details = |name: &&String| ProcessDetails { exec_id: (*name).clone(), ..Default::default() };
            ProcessInfo {
                pid,
                info: execs.get(&pid).map(|name| any(&details(name))).into(),
                ..Default::default()
            }
        });
        Ok(PidsResponse { processes: processes.collect(), ..Default::default() })
    }

    async fn stats(&self, _: &Context, request: StatsRequest) -> Result<StatsResponse> {
        self.ask(&request.id, Verb::Measure).await?;
        let metrics = self.task(&request.id).shown(|shown| metrics::parse(&shown.cgroup_files))?;
        Ok(StatsResponse { stats: MessageField::some(any(&metrics)), ..Default::default() })
    }

    async fn connect(&self, _: &Context, request: ConnectRequest) -> Result<ConnectResponse> {
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.task(&request.id).process(FIRST).map_or(0, |first| first.borrow().pid),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }
}
