//! A container: its root filesystem, its cgroup, and what its execs take over from its init process.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Pid;
use smolder_bpf::{Program, ProgramType};
use smolder_proto::{FsRequest, Process, Reattach, Response, Root};
use smolder_tracker::Restored;

use crate::cgroup::Cgroup;
use crate::child::Inherited;
use crate::disks::Disks;
use crate::fs_worker::{FsReply, FsWorker, Reaper};
use crate::rootfs::Rootfs;
use crate::saves::Saves;
use crate::{scratch, swap};

/// A container, from the mount of its root until its removal.
pub struct Container {
    number: u32,
    rootfs: Rootfs,
    cgroup: Cgroup,
    saves: Saves,
    inherited: Inherited,
    proxies_only_root: bool,
    /// The value of `smolder.upper.sync` that the container was created with, which is zero for none.
    sync_interval: Duration,
    /// The ID of the init process, from Create on.
    init_id: Option<u32>,
    /// The spec of the init process, whose user, privileges and environment the command server gets.
    init_spec: Option<Process>,
    /// The exit status of the init process, once it has exited.
    exit_status: Option<u32>,
    /// Whether the container stays frozen when the others thaw.
    is_held: bool,
    /// Whether the container has been created since the last Reattach.
    is_new: bool,
    /// The mount namespace that the container was created with, even if its processes move to another.
    mount_namespace: Option<File>,
    /// The filesystem worker, which the first [`FsRequest`] starts.
    fs_worker: Option<FsWorker>,
}

impl Container {
    /// Creates the container's cgroup and mounts its root. Container 0 also turns the guest's swap on.
    pub fn mount(number: u32, spec: &Root, disks: &mut Disks) -> Result<Self> {
        if number == 0 && spec.swap_bytes > 0 {
            swap::enable_zram(spec.swap_bytes)?;
        }
        let cgroup = Cgroup::create(number, spec.upper_memory_bytes > 0)?;
        let rootfs = Rootfs::mount(number, spec, disks)?;
        Ok(Self {
            number,
            rootfs,
            cgroup,
            saves: Saves::new(number),
            inherited: Inherited::default(),
            proxies_only_root: false,
            sync_interval: Duration::ZERO,
            init_id: None,
            init_spec: None,
            exit_status: None,
            is_held: false,
            is_new: true,
            mount_namespace: None,
            fs_worker: None,
        })
    }

    /// Applies the parts of the spec that must be in place before the init process is forked.
    pub fn configure(&mut self, spec: &smolder_proto::Container, init_id: u32) -> Result<()> {
        if let Some(limits) = &spec.limits {
            self.cgroup.set_limits(limits)?;
        }
        Program::load(ProgramType::CgroupDevice, &spec.device_filter, c"Apache-2.0")
            .and_then(|filter| filter.attach_to_cgroup(&self.cgroup))
            .context("cannot load the device filter")?;
        for mount in spec.mounts.iter().filter(|mount| mount.r#type == scratch::MOUNT_TYPE) {
            scratch::mount_once(mount)?;
        }
        self.inherited = spec.into();
        self.proxies_only_root = spec.proxies_only_root;
        self.sync_interval = Duration::from_millis(spec.sync_millis);
        self.init_id = Some(init_id);
        self.init_spec.clone_from(&spec.init);
        Ok(())
    }

    pub fn rootfs(&self) -> &Rootfs {
        &self.rootfs
    }

    pub fn rootfs_mut(&mut self) -> &mut Rootfs {
        &mut self.rootfs
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn cgroup_mut(&mut self) -> &mut Cgroup {
        &mut self.cgroup
    }

    /// Returns the path of the root without the container's mounts, if the rootfs proxy is to show only that.
    pub fn root_for_proxy(&self) -> Option<String> {
        self.proxies_only_root.then(|| self.rootfs.path())
    }

    pub fn inherited(&self) -> &Inherited {
        &self.inherited
    }

    pub fn saves(&self) -> &Saves {
        &self.saves
    }

    pub fn saves_mut(&mut self) -> &mut Saves {
        &mut self.saves
    }

    /// Begins to track the uppers, which have been restored from the commit `base` unless that is 0.
    pub fn track_restored(&mut self, interval: Duration, base: u64) -> Result<()> {
        self.saves.track(interval, base, self.rootfs.take_restored())
    }

    /// Begins to track the uppers, if the container's spec asks for that.
    pub fn track_as_configured(&mut self) -> Result<()> {
        if self.sync_interval.is_zero() {
            return Ok(());
        }
        self.saves.track(self.sync_interval, 0, Restored::default())
    }

    /// Applies a new task's settings for the uppers.
    pub fn reattach_uppers(&mut self, request: &Reattach) -> Result<()> {
        self.rootfs.limit_growth(request.room_bytes)?;
        self.saves.reattach(request, || self.cgroup.pids())
    }

    pub fn init_id(&self) -> Option<u32> {
        self.init_id
    }

    pub fn init_spec(&self) -> Option<&Process> {
        self.init_spec.as_ref()
    }

    pub fn exit_status(&self) -> Option<u32> {
        self.exit_status
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Freezes the container until [`Self::release`].
    pub fn hold(&mut self) -> Result<()> {
        self.is_held = true;
        self.cgroup.freeze()
    }

    pub fn release(&mut self) -> Result<()> {
        self.is_held = false;
        self.cgroup.thaw()
    }

    /// Returns whether the OOM killer has killed a process of the container since the last call.
    pub fn has_new_oom_kill(&mut self) -> Result<bool> {
        self.cgroup.has_new_oom_kill()
    }

    /// Keeps the mount namespace of the init process open, for the filesystem worker to enter.
    pub fn hold_mount_namespace(&mut self, init_pid: Pid) {
        self.mount_namespace = File::open(format!("/proc/{}/ns/mnt", init_pid.as_raw_pid())).ok();
    }

    /// Records the exit of the init process.
    pub fn record_exit(&mut self, status: u32) {
        self.exit_status = Some(status);
        // Releasing the namespace frees its tmpfs mounts, which may hold all of the guest's memory.
        self.mount_namespace = None;
    }

    /// Hands the container to a new task, which knows its init process as `init_id`.
    pub fn reattach(&mut self, init_id: u32) {
        self.init_id = Some(init_id);
        self.is_new = false;
        if let Some(worker) = &mut self.fs_worker {
            worker.abandon_request();
        }
    }

    /// Returns the container's PIDs, the usage of its upper, and the contents of the named cgroup files.
    pub fn inspect(&self, files: &[String]) -> Result<Response> {
        let (upper_bytes, upper_inodes) = self.rootfs.upper_usage()?;
        let pids = self.cgroup.pids();
        let files = self.cgroup.read_files(files);
        Ok(Response { pids, files, upper_bytes, upper_inodes, ..Response::default() })
    }

    /// Passes a request to the filesystem worker, which is started if it is not running.
    pub fn send_to_fs_worker(&mut self, request_id: u64, request: FsRequest) -> Result<()> {
        let namespace = self.mount_namespace.as_ref().map_or(0, |file| file.as_raw_fd().cast_unsigned());
        let worker = match &mut self.fs_worker {
            Some(worker) => worker,
            None => self.fs_worker.insert(FsWorker::start(self.number)?),
        };
        worker.send(request_id, &FsRequest { namespace, ..request })
    }

    /// Returns the socket that is readable when [`Self::receive_fs_reply`] has work to do.
    pub fn fs_worker_socket(&self) -> Option<BorrowedFd<'_>> {
        self.fs_worker.as_ref().map(AsFd::as_fd)
    }

    /// Reads from the filesystem worker, and returns the reply to send to the shim, if one is due.
    ///
    /// If the worker has exited, it goes to `reaper`, and its request fails.
    pub fn receive_fs_reply(&mut self, reaper: &mut Reaper) -> Result<Option<FsReply>> {
        let Some(worker) = &mut self.fs_worker else { return Ok(None) };
        let error = match worker.receive() {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let request_id = worker.awaited_request();
        // The eBPF programs that enforce the path rules died with the worker, so the container must not run on.
        if worker.enforces_gates() {
            self.cgroup.kill()?;
        }
        reaper.retire(self.fs_worker.take());
        Ok(request_id.map(|request_id| (request_id, Err(error))))
    }

    /// Kills the container's processes, stops its workers, and unmounts its root.
    pub fn destroy(mut self, reaper: &mut Reaper) -> Result<()> {
        let killed = self.cgroup.kill();
        self.saves.end(reaper);
        reaper.retire(self.fs_worker.take());
        self.rootfs.pod_upper().map(|upper| upper.remove(reaper)).transpose()?;
        killed
    }
}

/// Returns those of `uids` that one of the processes in `pids` runs as, or could switch back to.
pub fn users_in_use(pids: &[u32], mut uids: Vec<u32>) -> Vec<u32> {
    uids.retain(|&uid| pids.iter().any(|&pid| has_uid(pid, uid)));
    uids
}

/// Returns whether `uid` is the real, effective, saved or filesystem UID of a process.
fn has_uid(pid: u32, uid: u32) -> bool {
    let uid = uid.to_string();
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status)
        .lines()
        .filter_map(|line| line.strip_prefix("Uid:"))
        .any(|uids| uids.split('\t').any(|candidate| candidate == uid))
}
