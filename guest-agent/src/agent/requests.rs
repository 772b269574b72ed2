//! Carries out the shim's requests, each of which `agent.proto` describes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use smolder_proto::request::Kind;
use smolder_proto::{
    Forget, FsRequest, MemoryReport, Mount, Request, Response, Root, SHARES_DIR, Save, StreamBinding, Track,
    WriteUpper, fs_request, save,
};

use super::{Guest, snapshots};
use crate::dns::DnsRelay;
use crate::shares::Shares;
use crate::spill::Spill;
use crate::{clock, container, disks, kernel_limits, memory, memory_blocks, modules, sys};

/// The failure of an exec that the shim forgot before the exec had started.
pub const EXEC_CANCELLED: &str = "the exec was cancelled before it started";

/// Carries out a request. Returns `None` if a later event sends the reply: a new process's report,
/// the freezer, or a filesystem worker.
pub fn serve(guest: &mut Guest, request: Request) -> Result<Option<Response>> {
    let number = request.container;
    let mut response = Response::default();
    match request.kind.context("this guest's agent is too old for the request")? {
        Kind::Create(spec) => return create(guest, request.id, number, &spec).map(|()| None),
        Kind::Exec(spec) => return guest.runtime.exec(request.id, number, &spec).map(|()| None),
        Kind::DialCommands(dial) => return guest.runtime.dial_commands(request.id, dial.process),
        Kind::Freeze(_) => return snapshots::freeze(guest, request.id).map(|()| None),
        Kind::FsRequest(FsRequest { kind: Some(fs_request::Kind::Stage(stage)), .. }) => {
            let signal = guest.mount_shares()?.listen_for_changes();
            guest.staged.mount(stage, signal)?;
        }
        // A quiesced guest is being inspected, and nothing serves its shares.
        Kind::FsRequest(FsRequest { kind: Some(fs_request::Kind::FlushStaged(_)), .. })
            if guest.is_quiesced => {}
        Kind::FsRequest(work) => return send_to_fs_worker(guest, request.id, number, work).map(|()| None),

        Kind::Save(step) => return save(guest, request.id, number, step).map(|()| None),
        Kind::FindPendingWork(find) => {
            return snapshots::find_pending_work(guest, request.id, find).map(|()| None);
        }
        Kind::FindLockWaits(_) => return snapshots::find_lock_waits(guest, request.id).map(|()| None),
        Kind::Start(_) => {
            guest.lock_watch.note_start(&guest.runtime.containers, number);
            guest.runtime.start(number)?;
        }
        Kind::Hold(_) => guest.use_pipes(|runtime, outbox| runtime.hold(number, outbox))??,
        Kind::Adopt(binding) => guest.runtime.adopt(number, &binding)?,
        Kind::Signal(signal) => guest.runtime.signal(number, signal)?,
        Kind::Resize(size) => guest.runtime.processes.living(size.process)?.resize_terminal(&size)?,
        Kind::BindStreams(StreamBinding { process, streams, .. }) => {
            guest.runtime.processes.living(process)?.rebind(process, &streams);
        }
        Kind::Dial(dial) => guest.runtime.dial(dial)?,
        Kind::Forget(Forget { process }) => forget(guest, process)?,

        Kind::FindFreeSlot(_) => response.free_slot = guest.runtime.containers.find_free_slot().unwrap_or(0),
        Kind::EnableSpill(enable) => guest.spill = Some(Spill::enable(enable.disk, enable.bytes)?),
        Kind::MountModules(mount) => modules::enable(mount.disk)?,
        Kind::RaiseLimits(limits) => kernel_limits::raise(&limits, &guest.network)?,
        Kind::MoveSpill(to) => {
            guest.spill.as_mut().context("the guest has no spill file")?.move_to(to.offset)?
        }
        Kind::MountRoot(root) => mount_root(guest, number, &root)?,
        Kind::Network(network) => guest.network.configure(&network)?,
        Kind::Update(limits) => guest.runtime.containers.get_mut(number)?.cgroup_mut().set_limits(&limits)?,
        Kind::Inspect(query) => {
            response = inspect(guest, number, &query.files, query.pod_containers)?;
            response.users = container::users_in_use(&response.pids, query.users);
        }
        Kind::Remove(_) => guest.use_pipes(|runtime, _| runtime.remove_container(number))??,

        Kind::ReadUpper(read) => {
            if read.in_place {
                guest.disks.freeze()?;
            }
            response.pieces = guest.runtime.containers.get_mut(number)?.rootfs_mut().read_upper(read)?;
        }
        Kind::WriteUpper(write) => write_upper(guest, number, write)?,
        Kind::Track(start) => track(guest, number, start)?,
        Kind::ResizeUpper(root) => resize_upper(guest, number, &root)?,
        Kind::NameUppers(names) => guest.runtime.containers.name_uppers(names)?,
        Kind::Grow(grow) => guest.disks.grow(grow.disk, grow.bytes)?,
        Kind::Flush(_) => guest.disks.freeze()?,

        Kind::DropPageCache(_) => memory::drop_large_page_cache().context("cannot drop the page cache")?,
        Kind::Quiesce(quiesce) => response = snapshots::quiesce(guest, &quiesce.files)?,
        Kind::Bake(_) => response = snapshots::bake(guest)?,
        Kind::Reattach(reattach) => snapshots::reattach(guest, &reattach)?,
        Kind::Wake(wake) => snapshots::wake(guest, wake)?,
        Kind::ReadClock(_) => response.unix_nanos = clock::now().as_nanos().try_into()?,
        Kind::AdjustClock(adjust) => clock::adjust(adjust.nanos)?,
        Kind::ReadLog(_) => response.log = sys::read_kernel_log()?,
        Kind::ProbeMemory(_) => response.files = memory::probe(),
        Kind::ReadMemory(_) => response.memory = Some(read_memory(guest)?),
        Kind::SetOfflineMemory(offline) => memory_blocks::set_offline_count(offline.blocks.try_into()?)?,
    }
    Ok(Some(response))
}

fn read_memory(guest: &Guest) -> Result<MemoryReport> {
    Ok(MemoryReport {
        free_bytes: memory::free_bytes()?,
        free_bytes_at_snapshot: guest.free_bytes_at_snapshot,
        balloon_bytes: memory::balloon_bytes()?,
    })
}

fn mount_root(guest: &mut Guest, number: u32, root: &Root) -> Result<()> {
    if root.swap_bytes > 0 {
        guest.peaks.count_swap();
    }
    guest.spill.iter_mut().for_each(|spill| spill.configure(root));
    guest.runtime.containers.mount(number, root, &mut guest.disks)
}

fn resize_upper(guest: &mut Guest, number: u32, root: &Root) -> Result<()> {
    guest.runtime.containers.get_mut(number)?.rootfs_mut().resize_upper(root)?;
    guest.spill.iter_mut().for_each(|spill| spill.configure(root));
    Ok(())
}

fn create(guest: &mut Guest, request_id: u64, number: u32, spec: &smolder_proto::Container) -> Result<()> {
    let init = spec.init.as_ref().context("the container has no init process")?;
    guest.runtime.containers.get_mut(number)?.configure(spec, init.id)?;
    if spec.room_bytes > 0 {
        guest.limit_growth(number, spec.room_bytes)?;
    }
    if spec.relays_dns {
        guest.dns = Some(DnsRelay::start().context("cannot serve DNS for Docker")?);
    }
    let is_share = |mount: &Mount| mount.r#type == "bind" && mount.source.starts_with(SHARES_DIR);
    if spec.mounts.iter().any(is_share) {
        guest.mount_shares()?;
    }
    for volume in spec.mounts.iter().filter(|mount| mount.r#type == disks::VOLUME_MOUNT_TYPE) {
        guest.disks.mount_volume(volume, init)?;
    }
    guest.runtime.create(request_id, number, spec, init)
}

fn forget(guest: &mut Guest, id: u32) -> Result<()> {
    match guest.use_streams(id, |runtime, _| runtime.processes.forget(id))?? {
        Some(exec_request_id) => guest.connection.reply(exec_request_id, Err(anyhow!(EXEC_CANCELLED))),
        None => Ok(()),
    }
}

pub fn inspect(
    guest: &mut Guest,
    number: u32,
    files: &[String],
    with_pod_containers: bool,
) -> Result<Response> {
    let mut response = guest.runtime.containers.get(number)?.inspect(files)?;
    if with_pod_containers {
        for (number, container) in guest.runtime.containers.iter().filter(|&(number, _)| number > 0) {
            response.pod_containers.insert(number, container.inspect(files)?);
        }
    }
    let share_wait = guest.shares.as_mut().map(Shares::update_wait_time).unwrap_or_default();
    response.share_wait_micros = share_wait.as_micros().try_into()?;
    guest.peaks.sample_now();
    response.peak_scratch_bytes = guest.peaks.scratch_bytes();
    response.peak_process_bytes = guest.peaks.process_bytes();
    Ok(response)
}

fn send_to_fs_worker(guest: &mut Guest, request_id: u64, number: u32, request: FsRequest) -> Result<()> {
    if matches!(request.kind, Some(fs_request::Kind::Attach(_))) {
        guest.mount_shares()?;
    }
    guest.runtime.containers.get_mut(number)?.send_to_fs_worker(request_id, request)
}

fn write_upper(guest: &mut Guest, number: u32, write: WriteUpper) -> Result<()> {
    let rootfs = guest.runtime.containers.get_mut(number)?.rootfs_mut();
    // A write to a frozen filesystem would block the agent for ever.
    guest.disks.thaw_one(rootfs.upper_disk());
    rootfs.write_upper(write)?;
    guest.balance_spill();
    Ok(())
}

fn track(guest: &mut Guest, number: u32, Track { sync_millis, base_commit }: Track) -> Result<()> {
    guest.runtime.containers.get_mut(number)?.track_restored(Duration::from_millis(sync_millis), base_commit)
}

fn save(guest: &mut Guest, request_id: u64, number: u32, save: Save) -> Result<()> {
    guest.set_frozen_for_save(matches!(save.step, Some(save::Step::Read(read)) if read.freezes))?;
    if let Some(save::Step::End(end)) = save.step {
        guest.limit_growth(number, end.room_bytes)?;
    }
    let flushes_staged = !guest.is_quiesced && !matches!(save.step, Some(save::Step::End(_)));
    let saves = guest.runtime.containers.get_mut(number)?.saves_mut();
    let replies = saves.request(request_id, Save { flushes_staged, ..save });
    guest.relay_save_replies(replies)
}
