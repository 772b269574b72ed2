//! Runs the real owner against the simulated backend, with tokio's clock paused so that waiting takes no real time.

use std::rc::Rc;
use std::time::Duration;

use smolder_config::Config;
use smolder_vm_snapshot::Image;
use tokio::task::{JoinHandle, LocalSet};

use super::backend::FakeBackend;
use super::world::{World, world};
use crate::env::Env;
use crate::error::Result;
use crate::frontend::{Frontend, FrontendCall, TaskEvent};
use crate::handle::Handle;
use crate::id::{ProcessId, TaskId};
use crate::owner::Sandbox;
use crate::request::{CreateRequest, ProcessRequest, Request, Response};
use crate::status::ProcessState;

pub const SANDBOX_ID: &str = "box";
/// No request takes this long, however much work is ahead of it.
pub const FOREVER: Duration = Duration::from_secs(3600);

struct Recorder;

impl Frontend for Recorder {
    fn publish(&self, container: &str, event: TaskEvent) {
        world(|world| world.events.push((container.into(), event)));
    }

    fn open_control_api(&self, _: &Config) -> Result<()> {
        Ok(())
    }

    fn close_control_api(&self) {}

    fn describe_image(&self, _: &Config, _: &str) -> FrontendCall<Image> {
        unreachable!("only the real backend asks about images")
    }

    fn creation_time(&self, _: &str) -> FrontendCall<Option<std::time::SystemTime>> {
        unreachable!("only the real backend asks about containers")
    }

    fn lease_image(&self, _: &Config, _: &Image) -> FrontendCall<()> {
        unreachable!("only the real backend asks about images")
    }
}

/// Runs `test` with a handle of a new sandbox, and the task of that sandbox's owner.
pub fn run<T>(seed: u64, test: impl AsyncFnOnce(Handle, JoinHandle<()>) -> T) -> T {
    world(|world| *world = World { random: fastrand::Rng::with_seed(seed), ..World::default() });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (handle, inbox) = Handle::new();
        let task = TaskId { namespace: "default".into(), id: SANDBOX_ID.into() };
        let env = Env::new(task, inbox.status, Rc::new(Recorder));
        test(handle, tokio::task::spawn_local(Sandbox::<FakeBackend>::new(env, inbox.calls).run())).await
    })
}

/// Sends a request, and fails the test if the request is never answered.
pub fn call(handle: &Handle, request: Request) -> impl Future<Output = Result<Response>> + use<> {
    let response = tokio::time::timeout(FOREVER, handle.call(request));
    async { response.await.expect("a request was never answered") }
}

/// Waits for a process to stop, and returns its exit status.
pub async fn wait(handle: &Handle, process: &ProcessId) -> u32 {
    let mut status = handle.process(process).unwrap();
    let stopped = status.wait_for(|status| matches!(status.state, ProcessState::Stopped(_)));
    match tokio::time::timeout(FOREVER, stopped).await.expect("a process never stopped").unwrap().state {
        ProcessState::Stopped(exit) => exit.status,
        _ => unreachable!("the wait is over"),
    }
}

pub fn create(id: &str, bundle: &str) -> Request {
    Request::Create(Box::new(CreateRequest {
        id: id.into(),
        bundle: bundle.into(),
        ..CreateRequest::default()
    }))
}

pub fn to_init(request: ProcessRequest) -> Request {
    Request::Process(ProcessId::Init, request)
}

pub fn exec() -> ProcessRequest {
    let spec = serde_json::json!({"user": {"uid": 0, "gid": 0}, "args": ["true"], "cwd": "/"});
    ProcessRequest::Exec(serde_json::from_value(spec).unwrap(), Default::default())
}

pub fn kill(signal: i32) -> ProcessRequest {
    ProcessRequest::Kill { signal, all: false }
}
