//! A [`Backend`] whose steps only take time and may fail. It asserts what the real backend relies on.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use oci_spec::runtime::LinuxResources;
use serde_json::json;
use smolder_config::{Config, Schedule};
use tokio::net::TcpStream;

use super::guest::FakeGuest;
use super::world::{delay, step, world};
use crate::agent::{AgentClient, AgentEvents, Positions, Thaw};
use crate::backend::{
    Backend, Deadlock, GuestRef, HostEvent, Interest, Resized, RestorePlan, Restored, SaveCause,
};
use crate::containers::{Bundle, Container, Containers};
use crate::env::Env;
use crate::error::{Error, Result, VmError};
use crate::id::{ContainerId, TaskId};
use crate::network::Traffic;
use crate::request::{
    ChangesQuery, CheckpointKind, CheckpointReport, CreateRequest, Response, RollbackReport, StorageRequest,
};
use crate::rootfs::Rootfs;
use crate::spec;
use crate::spool::ChangeSpool;
use crate::task::BoxFuture;
use crate::time::Timings;

pub const GUEST_TIMEOUT: Duration = Duration::from_secs(30);
pub const STANDBY_AFTER: Duration = Duration::from_secs(4);
/// A sandbox whose Create request has this bundle is a pod.
pub const POD_BUNDLE: &str = "/nonexistent/pod";
/// How long it takes to read a running guest's changes.
pub const READ_DURATION: Duration = Duration::from_secs(10);

pub struct FakeBackend {
    env: Env,
    agent: AgentClient,
    agent_events: AgentEvents,
    next_slot: u32,
}

async fn open_container(
    env: Env,
    id: ContainerId,
    request: Box<CreateRequest>,
    agent: AgentClient,
) -> Result<Container> {
    step().await?;
    let namespaces = ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
    let spec = json!({
        "ociVersion": "1.2.0",
        "process": {"user": {"uid": 0, "gid": 0}, "args": ["true"], "cwd": "/"},
        "linux": {"namespaces": namespaces},
    });
    let spec = serde_json::from_value(spec).unwrap();
    let config = Config::default();
    let plan = spec::plan(&spec, None, &config, None, Default::default(), &request.stdio)?;
    let task = TaskId { namespace: env.task.namespace.clone(), id: request.id.clone() };
    let bundle = Bundle { task, request, spec, rootfs: Rootfs::default(), docker: None };
    Container::open(env, id, bundle, plan.container, agent, &config, &plan.vm_size).await
}

async fn open_checkpoint() -> Result<()> {
    if world(|world| world.are_checkpoints_locked) { std::future::pending().await } else { step().await }
}

/// Gives the guest a container's init process.
fn create_init(container: &Container) {
    let init = container.processes.init();
    init.set_guest_pid(init.guest_id());
    world(|world| world.processes.insert(init.guest_id()));
}

impl Backend for FakeBackend {
    type Guest = FakeGuest;
    type Checkpoint = ();
    type Rollback = ();
    type Capture = ();

    async fn create(env: &Env, request: Box<CreateRequest>) -> Result<(Self, Containers, RestorePlan<Self>)> {
        let is_pod = request.bundle == POD_BUNDLE;
        let (agent, agent_events) = AgentClient::new(GUEST_TIMEOUT, env.activity.clone());
        let container = open_container(env.clone(), ContainerId::Sandbox, request, agent.clone()).await?;
        let is_recovery = world(|world| {
            assert_eq!(world.hosts, 0, "a second sandbox was created beside the first");
            world.hosts += 1;
            world.has_suspended_vm && !is_pod
        });
        let host = Self { env: env.clone(), agent, agent_events, next_slot: 1 };
        Ok((
            host,
            Containers::new(container, is_pod),
            if is_recovery { RestorePlan::Recover } else { RestorePlan::Boot },
        ))
    }

    async fn finish_create(&mut self, containers: &mut Containers) -> Result<()> {
        step().await?;
        containers.sandbox_mut().publish(1000);
        Ok(())
    }

    async fn join_network(&mut self) -> Result<()> {
        step().await
    }

    async fn release(self, guest: Option<FakeGuest>) {
        delay().await;
        drop(guest);
        world(|world| world.hosts -= 1);
    }

    fn schedule(&self) -> Schedule {
        Schedule {
            standby_after: Some(STANDBY_AFTER),
            idle_cpu: 5,
            timers: smolder_config::Timers::Connected,
            ttl: None,
            upper_sync: None,
        }
    }

    async fn next_event(&mut self, guest: Option<&mut FakeGuest>, interest: Interest) -> HostEvent {
        let packet = world(|world| Rc::clone(&world.packet));
        let helpers_killed = world(|world| Rc::clone(&world.helpers_killed));
        let is_suspended = guest.is_none();
        tokio::select! {
            biased;
            event = self.agent_events.next() => HostEvent::Agent(event),
            Some(report) = async { Some(Self::guest_exited(guest?).await) } => HostEvent::VmmExited(report),
            () = helpers_killed.notified(), if interest.helpers => HostEvent::HostFailed("killed".into()),
            () = packet.notified(), if interest.new_work && is_suspended => HostEvent::Packet,
        }
    }

    async fn restore(
        &mut self,
        containers: &mut Containers,
        plan: RestorePlan<Self>,
        _: Positions,
        deferred: &mut Vec<smolder_proto::Request>,
    ) -> Result<Restored<FakeGuest>, VmError> {
        if !matches!(plan, RestorePlan::Wake) {
            world(|world| world.processes.clear());
            for container in containers.living_mut() {
                container.processes.stop_execs_except(&[]).await;
                create_init(container);
            }
        }
        step().await?;
        let guest = FakeGuest::start(&self.agent);
        world(|world| {
            world.has_suspended_vm = false;
            world.has_unsaved_files = !matches!(plan, RestorePlan::Boot);
        });
        self.agent.wake(std::mem::take(deferred), Thaw::Now).await.map_err(VmError::Fatal)?;
        step().await.map_err(VmError::Fatal)?;
        Ok(Restored { guest, timings: Timings::start(), late: None })
    }

    async fn suspend(
        &mut self,
        containers: &mut Containers,
        guest: FakeGuest,
    ) -> Result<(), (FakeGuest, VmError)> {
        let suspended = async {
            if world(|world| world.do_suspends_fail) {
                return Err(Error::Vmm("the disk is full".into()).into());
            }
            self.agent.freeze().await?;
            step().await?;
            let stats = self.agent.quiesce(&[]).await.map_err(VmError::Fatal)?;
            step().await.map_err(VmError::Fatal)?;
            containers.record_stats(&self.env.status, &ContainerId::Sandbox, stats);
            Ok(())
        };
        if let Err(error) = suspended.await {
            return Err((guest, error));
        }
        world(|world| {
            world.has_suspended_vm = true;
            world.has_unsaved_files = true;
        });
        Ok(())
    }

    async fn discard_guest(&mut self, guest: Option<FakeGuest>) -> Result<()> {
        drop(guest);
        world(|world| world.has_suspended_vm = false);
        step().await
    }

    fn limit_rates(_: &FakeGuest, _: crate::vm::Limited) {}

    fn kill_guest(_: &FakeGuest) {}

    async fn guest_exited(guest: &mut FakeGuest) -> String {
        guest.crashed().await;
        "Firecracker crashed".into()
    }

    async fn end_placeholder(&mut self) {}

    async fn prepare_to_end(&mut self, _: &mut FakeGuest) {
        delay().await;
    }

    async fn save_upper(
        &mut self,
        _: &Containers,
        _: &ContainerId,
        guest: Option<&mut FakeGuest>,
        _: SaveCause,
    ) -> Result<()> {
        assert!(guest.is_some() || world(|world| world.has_suspended_vm), "there is nothing to save from");
        step().await?;
        world(|world| world.has_unsaved_files = false);
        Ok(())
    }

    async fn write_back(&mut self, _: &Containers, _: SaveCause) -> Result<()> {
        Ok(())
    }

    fn save_changes(&self, _: &Containers) -> BoxFuture<Result<bool>> {
        Box::pin(async {
            let guest = world(|world| (world.vms, world.restores));
            let saved = step().await;
            assert_eq!(world(|world| (world.vms, world.restores)), guest, "the guest changed under a save");
            saved.map(|()| true)
        })
    }

    fn invalidate_snapshot(&mut self) -> Result<()> {
        world(|world| {
            assert!(!world.has_unsaved_files, "the last copy of the container's files was given up");
            world.has_suspended_vm = false;
        });
        Ok(())
    }

    fn traffic(&self) -> BoxFuture<Result<Traffic>> {
        Box::pin(async { Ok(Traffic { received_bytes: 0, since_last: Duration::MAX }) })
    }

    fn forwarded_bytes(&self) -> u64 {
        0
    }

    fn is_being_probed(&self) -> bool {
        false
    }

    fn drop_held_packets(&mut self) {}

    fn forward_port(&mut self, _: TcpStream) -> BoxFuture<()> {
        unreachable!("this backend reports no connections")
    }

    fn dial(&mut self, _: tokio::net::UnixStream, _: crate::DialTarget) -> BoxFuture<Result<()>> {
        unreachable!("no test dials")
    }

    fn open_container(&self, _: &Containers, request: Box<CreateRequest>) -> BoxFuture<Result<Container>> {
        let id = ContainerId::Pod(request.id.clone());
        Box::pin(open_container(self.env.clone(), id, request, self.agent.clone()))
    }

    async fn add_container(
        &mut self,
        containers: &mut Containers,
        _: &mut FakeGuest,
        id: &ContainerId,
        mut container: Container,
    ) -> Result<()> {
        assert!(containers.get(id).is_none(), "a container was added twice");
        container.agent = self.agent.for_container(self.next_slot);
        self.next_slot = self.next_slot % 12 + 1;
        containers.insert(id.clone(), container);
        step().await?;
        create_init(&containers[id]);
        containers[id].publish(2000);
        Ok(())
    }

    async fn release_container(&mut self, _: &mut Containers, _: &ContainerId, _: Option<&mut FakeGuest>) {
        delay().await;
    }

    fn is_paging(&self) -> bool {
        false
    }

    async fn prepare_start(&mut self, _: &mut Containers, _: &ContainerId) -> Result<()> {
        Ok(())
    }

    fn time_to_save_state(&self) -> Option<std::time::Duration> {
        None
    }

    async fn move_directories(&mut self) {}

    async fn save_state(&mut self, _: &Containers) -> Result<()> {
        unreachable!("a pod of this backend never has a state to save")
    }

    async fn note_exit(&mut self, _: &Containers, _: &ContainerId, _: u32) {}

    fn find_deadlocks(&mut self) -> BoxFuture<Result<Vec<Deadlock>>> {
        unreachable!("this backend never asks for a search")
    }

    async fn save_standby_state(&mut self, _: &Containers) {
        unreachable!("a pod of this backend never has a state to save")
    }

    async fn discard_state(&mut self) -> Result<()> {
        Ok(())
    }

    async fn revoke_standby_state(&mut self) -> Result<()> {
        Ok(())
    }

    async fn release_state(&mut self) {}

    fn pod_checkpoint(&self) -> Option<&str> {
        None
    }

    fn check_checkpoint(&self, containers: &Containers, _: &CheckpointKind) -> Result<()> {
        containers.workload().map(drop)
    }

    async fn capture(
        &mut self,
        _: &mut Containers,
        guest: Option<&mut FakeGuest>,
        kind: CheckpointKind,
    ) -> Result<(), VmError> {
        assert!(guest.is_none() || !matches!(kind, CheckpointKind::Baked(_)), "a running guest was baked");
        step().await?;
        if guest.is_some() { step().await.map_err(VmError::Fatal) } else { Ok(()) }
    }

    async fn commit(
        &mut self,
        _: &mut Containers,
        _: Option<&mut FakeGuest>,
        (): (),
    ) -> Result<CheckpointReport> {
        step().await.map(|()| CheckpointReport::default())
    }

    fn open_checkpoint(&self, _: &Containers, _: &str) -> BoxFuture<Result<()>> {
        Box::pin(open_checkpoint())
    }

    async fn plan_rollback(
        &mut self,
        containers: &Containers,
        guest: Option<&mut FakeGuest>,
        (): (),
        _: bool,
    ) -> Result<((), RollbackReport)> {
        self.plan_reset(containers, guest).await.map(|()| ((), RollbackReport::default()))
    }

    async fn plan_reset(&mut self, containers: &Containers, _: Option<&mut FakeGuest>) -> Result<()> {
        containers.workload()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        step().await
    }

    async fn update_limits(
        &mut self,
        _: &mut Containers,
        _: &ContainerId,
        _: GuestRef<'_, Self>,
        _: &LinuxResources,
    ) -> Result<Resized> {
        step().await.map(|()| Resized::Done)
    }

    async fn resize(
        &mut self,
        _: &mut Containers,
        _: &mut FakeGuest,
        sizes: &crate::NewSizes,
    ) -> Result<Resized> {
        step().await.map(|()| if sizes.upper.is_empty() { Resized::Done } else { Resized::NeedsRestore })
    }

    fn read_changes(&self, _: &Containers, query: ChangesQuery) -> BoxFuture<Result<ChangeSpool>> {
        Box::pin(async move {
            if query.checkpoint.is_some() {
                open_checkpoint().await?;
            } else {
                let guest = world(|world| (world.vms, world.restores));
                tokio::time::sleep(READ_DURATION).await;
                assert_eq!(
                    world(|world| (world.vms, world.restores)),
                    guest,
                    "the guest changed under a reader"
                );
            }
            Ok(ChangeSpool::new(Path::new("/nonexistent")))
        })
    }

    async fn serve_storage(
        &mut self,
        _: &mut Containers,
        guest: Option<&mut FakeGuest>,
        request: StorageRequest,
    ) -> Result<Response> {
        assert!(guest.is_some() || request.needs_no_guest(), "a suspended guest was to be changed");
        step().await.map(|()| Response::Done)
    }

    async fn change_network(&mut self, _: crate::request::NetworkChange) -> Result<()> {
        step().await
    }

    async fn read_suspended_log(&mut self) -> Result<Vec<u8>> {
        assert_eq!(world(|world| world.vms), 0);
        step().await.map(|()| Vec::new())
    }
}
