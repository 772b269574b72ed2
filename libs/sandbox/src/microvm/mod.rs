//! The [`Backend`] that runs a sandbox in a Firecracker microVM. This file only passes each call on to the module
//! that does the work.

mod changes;
mod checkpoint;
mod connections;
mod create;
mod drives;
mod freshness;
mod gates;
mod history;
mod inspect;
mod limits;
mod memory;
mod metadata;
mod network_rules;
mod pod;
mod port_forward;
mod replace;
mod resources;
mod restore;
mod resume;
mod saves;
mod shares;
mod source;
mod suspend;

use std::time::Duration;

use oci_spec::runtime::LinuxResources;
use smolder_config::Schedule;
use tokio::net::{TcpStream, UnixStream};

use self::checkpoint::Capture;
pub(crate) use self::freshness::unmount_all as unmount_rootfs_proxy;
use self::inspect::inspect_suspended;
pub(crate) use self::resources::HostResources;
use self::restore::plan::Rollback;
use self::source::CheckpointSource;
use crate::agent::{AgentClient, Positions};
use crate::backend::{
    Backend, Deadlock, GuestRef, HostEvent, Interest, Resized, RestorePlan, Restored, SaveCause,
};
use crate::containers::{Container, Containers, SaveIf};
use crate::env::Env;
use crate::error::{Error, Result, VmError};
use crate::id::ContainerId;
use crate::network::Traffic;
use crate::request::{
    ChangesQuery, CheckpointKind, CheckpointReport, CreateRequest, DialTarget, NetworkChange, NewSizes,
    Response, RollbackReport, StorageRequest,
};
use crate::spool::ChangeSpool;
use crate::task::{BoxFuture, sleep_until};
use crate::vm::{Limited, Vm};

impl Backend for HostResources {
    type Guest = Vm;
    type Checkpoint = CheckpointSource;
    type Rollback = Rollback;
    type Capture = Capture;

    async fn create(env: &Env, request: Box<CreateRequest>) -> Result<(Self, Containers, RestorePlan<Self>)> {
        create::create(env, request).await
    }

    async fn finish_create(&mut self, containers: &mut Containers) -> Result<()> {
        create::finish(self, containers).await
    }

    async fn join_network(&mut self) -> Result<()> {
        let network = self.network.join().await?;
        self.configure_guest_network(network).await
    }

    async fn release(self, guest: Option<Vm>) {
        create::release(self, guest).await;
    }

    fn schedule(&self) -> Schedule {
        self.spec.schedule
    }

    async fn next_event(&mut self, mut guest: Option<&mut Vm>, interest: Interest) -> HostEvent {
        loop {
            let is_running = guest.is_some();
            let clock_check = guest.as_ref().map(|vm| vm.clock_check_due());
            let vmm_exit = async { Some(guest.as_mut()?.exited().await) };
            let file_server_exit = async { Some(self.file_server.as_mut()?.exited().await) };
            let connection_count = self.connections.count();
            let port_forward = async { self.port_forwards.as_ref()?.accept(connection_count).await };
            let firewall_rules = async { Some(self.firewall.as_mut()?.rules_added(is_running).await) };
            let deadlock_check = self.resume.as_ref().and_then(|resume| resume.deadlocks.due_at());
            let compacted = self.snapshot.compacted();
            let standby_save = async {
                let resume = self.resume.as_mut().filter(|_| !is_running)?;
                resume.standby_save.due().await;
                compacted.await;
                Some(())
            };
            return tokio::select! {
                event = self.agent_events.next() => HostEvent::Agent(event),
                Some(report) = vmm_exit => HostEvent::VmmExited(report),
                _ = self.host.placeholder.exited(), if interest.helpers => {
                    HostEvent::HostFailed("the task's process was killed on the host".into())
                }
                Some(report) = file_server_exit, if interest.helpers => HostEvent::HostFailed(report),
                Some(report) = firewall_rules, if interest.helpers => HostEvent::HostFailed(report),
                Some(()) = async { clock_check?.await.ok() }, if interest.new_work => HostEvent::ClockCheckDue,
                () = sleep_until(deadlock_check), if is_running && interest.new_work => HostEvent::DeadlockCheckDue,
                Some(client) = port_forward, if interest.new_work => HostEvent::Connection(client),
                Some(process) = self.connections.next_closed(), if interest.new_work => HostEvent::ConnectionClosed(process),
                Some(()) = standby_save, if interest.new_work => HostEvent::StandbyStateDue,
                () = self.network.packet_waiting(), if interest.new_work => {
                    if is_running {
                        // This packet was on its way to a standby tap when the guest woke.
                        self.network.drain_standby_taps(true);
                        continue;
                    }
                    HostEvent::Packet
                }
            };
        }
    }

    async fn restore(
        &mut self,
        containers: &mut Containers,
        plan: RestorePlan<Self>,
        positions: Positions,
        deferred: &mut Vec<smolder_proto::Request>,
    ) -> Result<Restored<Vm>, VmError> {
        let is_wake = matches!(plan, RestorePlan::Wake);
        let is_rollback = matches!(plan, RestorePlan::Rollback(_));
        resume::revoke_standby_save(self).await?;
        let identity = restore::install::install(self, containers, plan, positions, deferred).await;
        let restored = restore::run::run(self, containers, identity.map_err(VmError::Fatal)?, deferred).await;
        if is_wake && matches!(restored, Err(VmError::Recoverable(_))) {
            self.snapshot.schedule_offload();
            resume::request_standby_save(self);
        }
        // A guest whose pager has ended fails in whatever it was doing, and only the pager knows why.
        let pager_failure = || self.snapshot.pager()?.failure().map(VmError::Fatal);
        let restored = restored.map_err(|error| pager_failure().unwrap_or(error))?;
        if is_rollback {
            self.successor.prepare(&self.host, self.snapshot.dir());
            resume::note_rollback(self, containers).await;
        }
        Ok(restored)
    }

    async fn suspend(&mut self, containers: &mut Containers, guest: Vm) -> Result<(), (Vm, VmError)> {
        suspend::suspend(self, containers, guest).await
    }

    async fn discard_guest(&mut self, guest: Option<Vm>) -> Result<()> {
        self.connections.close_all();
        suspend::discard(self, guest).await
    }

    fn limit_rates(guest: &Vm, limited: Limited) {
        guest.limit_rates(limited);
    }

    fn kill_guest(guest: &Vm) {
        guest.kill();
    }

    async fn guest_exited(guest: &mut Vm) -> String {
        guest.exited().await
    }

    async fn end_placeholder(&mut self) {
        self.host.placeholder.end().await;
    }

    async fn prepare_to_end(&mut self, _: &mut Vm) {
        if let Some(server) = &self.file_server {
            server.drain_connections().await;
        }
        suspend::flush_disks(self).await;
    }

    async fn save_upper(
        &mut self,
        containers: &Containers,
        container: &ContainerId,
        guest: Option<&mut Vm>,
        cause: SaveCause,
    ) -> Result<()> {
        let Container { upper, agent, .. } = &containers[container];
        let save = async |agent: &AgentClient| match cause {
            SaveCause::Snapshotter | SaveCause::Pause => upper.save_all(agent).await,
            SaveCause::Exit => upper.save_at_exit(agent).await,
        };
        match guest {
            // The containers are frozen first, because a running process could hold a file's lock while it waits
            // for a bind mount. The guest agent, which relays the bind mounts, would then wait for that lock for
            // ever. Tracked changes are read by another process.
            Some(_) if cause == SaveCause::Snapshotter && upper.journal_writer(agent).is_none() => {
                agent.while_frozen(save(agent)).await
            }
            Some(_) => save(agent).await,
            // The guest's changes were saved when it was suspended.
            None if upper.journal_state().is_of_present_guest() => Ok(()),
            None => {
                inspect_suspended(self, async |guest| save(&guest.for_container(agent.container())).await)
                    .await
            }
        }
    }

    async fn write_back(&mut self, containers: &Containers, cause: SaveCause) -> Result<()> {
        let upper = &containers.sandbox().upper;
        let written = upper.write_back(cause == SaveCause::Exit).await;
        // After a pause whose write-back has failed, Docker gets errors from the rootfs proxy, and not stale files.
        if cause == SaveCause::Exit || (cause == SaveCause::Pause && written.is_ok()) {
            upper.expect_host_writes(true);
            self.freshness.uncover().await?;
        }
        written
    }

    fn save_changes(&self, containers: &Containers) -> BoxFuture<Result<bool>> {
        Box::pin(saves::save_all(self, containers, SaveIf::Changed))
    }

    fn invalidate_snapshot(&mut self) -> Result<()> {
        self.snapshot.invalidate()
    }

    fn traffic(&self) -> BoxFuture<Result<Traffic>> {
        Box::pin(self.network.traffic())
    }

    fn forwarded_bytes(&self) -> u64 {
        self.connections.output_bytes()
    }

    fn is_being_probed(&self) -> bool {
        self.network.is_being_probed()
    }

    fn is_paging(&self) -> bool {
        self.snapshot.pager().is_some_and(|pager| pager.memory().is_none())
    }

    fn drop_held_packets(&mut self) {
        self.network.drain_standby_taps(false);
    }

    fn forward_port(&mut self, client: TcpStream) -> BoxFuture<()> {
        let opened = port_forward::forward(client, &mut self.connections, &self.agent);
        Box::pin(async move {
            if let Err(error) = async { opened?.await }.await {
                tracing::warn!("cannot forward a port: {error}");
            }
        })
    }

    fn dial(&mut self, client: UnixStream, target: DialTarget) -> BoxFuture<Result<()>> {
        let opened = if self.spec.is_pod && target == DialTarget::Commands {
            Err(Error::Unsupported("the command server in a pod".into()))
        } else {
            self.connections.open(client, target, &self.agent)
        };
        Box::pin(async move { opened?.await })
    }

    fn open_container(
        &self,
        containers: &Containers,
        request: Box<CreateRequest>,
    ) -> BoxFuture<Result<Container>> {
        Box::pin(pod::open(self, containers, request))
    }

    async fn add_container(
        &mut self,
        containers: &mut Containers,
        guest: &mut Vm,
        id: &ContainerId,
        container: Container,
    ) -> Result<()> {
        pod::add(self, containers, guest, id, container).await
    }

    async fn release_container(
        &mut self,
        containers: &mut Containers,
        id: &ContainerId,
        guest: Option<&mut Vm>,
    ) {
        pod::release(self, containers, id, guest.as_deref()).await;
    }

    async fn prepare_start(&mut self, containers: &mut Containers, id: &ContainerId) -> Result<()> {
        resume::prepare_start(self, containers, id).await
    }

    async fn note_exit(&mut self, containers: &Containers, id: &ContainerId, status: u32) {
        resume::note_exit(self, containers, id, status).await;
    }

    fn find_deadlocks(&mut self) -> BoxFuture<Result<Vec<Deadlock>>> {
        let resume = self.resume.as_mut().expect("only a pod with smolder.resume asks for a search");
        Box::pin(resume.deadlocks.search(&resume.held, self.agent.clone(), self.file_server.as_ref()))
    }

    fn time_to_save_state(&self) -> Option<Duration> {
        self.resume.as_ref().filter(|resume| resume.has_run()).map(|_| self.spec.config.timeouts.snapshot.0)
    }

    async fn move_directories(&mut self) {
        resume::move_directories(self).await;
    }

    async fn save_state(&mut self, containers: &Containers) -> Result<()> {
        resume::save(self, containers).await
    }

    async fn save_standby_state(&mut self, containers: &Containers) {
        resume::save_in_standby(self, containers).await;
    }

    async fn revoke_standby_state(&mut self) -> Result<()> {
        resume::revoke_standby_save(self).await
    }

    async fn discard_state(&mut self) -> Result<()> {
        resume::discard_state(self).await
    }

    async fn release_state(&mut self) {
        resume::release(self).await;
    }

    fn pod_checkpoint(&self) -> Option<&str> {
        self.spec.pod_checkpoint.as_deref()
    }

    fn check_checkpoint(&self, containers: &Containers, kind: &CheckpointKind) -> Result<()> {
        checkpoint::check(self, containers, kind)
    }

    async fn capture(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Vm>,
        kind: CheckpointKind,
    ) -> Result<Capture, VmError> {
        checkpoint::capture(self, containers, guest, &kind).await
    }

    async fn commit(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Vm>,
        capture: Capture,
    ) -> Result<CheckpointReport> {
        let report = checkpoint::commit(self, containers, guest.is_some(), capture).await?;
        if guest.is_some() {
            self.successor.prepare(&self.host, self.snapshot.dir());
        }
        Ok(report)
    }

    fn open_checkpoint(&self, containers: &Containers, name: &str) -> BoxFuture<Result<CheckpointSource>> {
        Box::pin(replace::open_checkpoint(self, containers, name))
    }

    async fn plan_rollback(
        &mut self,
        containers: &Containers,
        guest: Option<&mut Vm>,
        checkpoint: CheckpointSource,
        inherits_gates: bool,
    ) -> Result<(Rollback, RollbackReport)> {
        replace::plan_rollback(self, containers, guest.is_some(), checkpoint, inherits_gates).await
    }

    async fn plan_reset(&mut self, containers: &Containers, guest: Option<&mut Vm>) -> Result<()> {
        replace::plan_reset(self, containers, guest.is_some()).await
    }

    async fn update_limits(
        &mut self,
        containers: &mut Containers,
        id: &ContainerId,
        guest: GuestRef<'_, Self>,
        resources: &LinuxResources,
    ) -> Result<Resized> {
        limits::update(self, containers, id, guest, resources).await
    }

    async fn resize(
        &mut self,
        containers: &mut Containers,
        guest: &mut Vm,
        sizes: &NewSizes,
    ) -> Result<Resized> {
        limits::resize(self, containers, guest, sizes).await
    }

    fn read_changes(&self, containers: &Containers, query: ChangesQuery) -> BoxFuture<Result<ChangeSpool>> {
        changes::read_concurrently(self, containers, &query)
            .unwrap_or_else(|error| Box::pin(async { Err(error) }))
    }

    async fn serve_storage(
        &mut self,
        containers: &mut Containers,
        guest: Option<&mut Vm>,
        request: StorageRequest,
    ) -> Result<Response> {
        let done = |()| Response::Done;
        let response = match request {
            StorageRequest::ReadChanges(query) if guest.is_some() => {
                changes::read_frozen(self, containers, &query).await.map(Response::Changes)
            }
            StorageRequest::ReadChanges(query) => {
                changes::read_suspended(self, containers, &query).await.map(Response::Changes)
            }
            StorageRequest::WriteChanges(spool) => changes::write(self, containers, spool).await.map(done),
            StorageRequest::ReleaseApplied if guest.is_some() => {
                changes::release_applied(self).await.map(done)
            }
            StorageRequest::ReleaseApplied => Ok(Response::Done),
            StorageRequest::SetGate(gate) => {
                resume::request_standby_save(self);
                gates::set(self, containers, gate).await.map(Response::Gate)
            }
            StorageRequest::ListDenials => {
                let collected = gates::collect_denials(self, containers, guest.is_some()).await;
                collected.map(|()| Response::Denials(self.storage.denials.list()))
            }
            StorageRequest::AttachDrive(attachment) => {
                drives::attach(self, containers, attachment).await.map(done)
            }
            StorageRequest::DetachDrive(name) => drives::detach(self, containers, &name).await.map(done),
        };
        self.storage.publish(&self.env.status);
        response
    }

    async fn change_network(&mut self, change: NetworkChange) -> Result<()> {
        resume::request_standby_save(self);
        network_rules::change(self, change).await
    }

    async fn read_suspended_log(&mut self) -> Result<Vec<u8>> {
        inspect_suspended(self, AgentClient::kernel_log).await
    }
}
