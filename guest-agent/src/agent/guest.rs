//! The parts of the agent's state, and the operations that both events and requests need.

use std::fs::File;

use anyhow::Result;
use smolder_proto::ROOTFS_PROXY;

use crate::clock::Clock;
use crate::connection::{Connection, Outbox};
use crate::disks::Disks;
use crate::dns::DnsRelay;
use crate::fs_worker::FsReply;
use crate::network::Network;
use crate::peaks::MemoryPeaks;
use crate::pending_work::{LockWatch, Search, Timeouts};
use crate::pipe_watchdog::PipeWatchdog;
use crate::process::Process;
use crate::runtime::Runtime;
use crate::shares::{Shares, relay_during};
use crate::spill::Spill;
use crate::staged::StagedDirs;
use crate::{cgroup, kmsg, sys};

/// All of the agent's state. Each part keeps its own invariants.
pub struct Guest {
    pub connection: Connection,
    /// `/dev/urandom`, through which each wake reseeds the kernel.
    pub random: File,
    pub clock: Clock,
    pub network: Network,
    /// The shares, which are mounted when a container first needs them.
    pub shares: Option<Shares>,
    pub staged: StagedDirs,
    pub dns: Option<DnsRelay>,
    pub disks: Disks,
    pub spill: Option<Spill>,
    pub peaks: MemoryPeaks,
    /// How much memory was free at the last Quiesce.
    pub free_bytes_at_snapshot: u64,
    pub runtime: Runtime,
    pub search: Search,
    pub lock_watch: LockWatch,
    pub timeouts: Timeouts,
    pipe_watchdog: PipeWatchdog,
    /// Whether a save has frozen the containers.
    is_frozen_for_save: bool,
    /// The ID of the Freeze request that is waiting for the containers to stop.
    pub pending_freeze: Option<u64>,
    /// Set from Freeze until the Wake that thaws the containers.
    pub is_frozen: bool,
    /// Set from Quiesce until Wake. A snapshot may then cut the connection at any moment, so the agent
    /// sends only replies.
    pub is_quiesced: bool,
    /// Set if a Reattach has failed. The shim may have sent a Wake behind it, which must not thaw the containers.
    pub has_failed_to_reattach: bool,
}

impl Guest {
    /// Connects to the shim.
    pub fn connect(network: Network) -> Result<Self> {
        let pipe_watchdog = PipeWatchdog::start()?;
        let random = File::open("/dev/urandom")?;
        Ok(Self {
            connection: Connection::connect()?,
            random,
            clock: Clock::default(),
            network,
            shares: None,
            staged: StagedDirs::default(),
            dns: None,
            disks: Disks::default(),
            spill: None,
            peaks: MemoryPeaks::new(),
            free_bytes_at_snapshot: 0,
            runtime: Runtime::default(),
            search: Search::default(),
            lock_watch: LockWatch::default(),
            timeouts: Timeouts::default(),
            pipe_watchdog,
            is_frozen_for_save: false,
            pending_freeze: None,
            is_frozen: false,
            is_quiesced: false,
            has_failed_to_reattach: false,
        })
    }

    /// Moves pages between memory and the spill file as the limits require. A failure is only logged, since the next round may succeed.
    pub fn balance_spill(&mut self) {
        if let Some(Err(error)) = self.spill.as_mut().map(|spill| spill.balance(&self.runtime.containers)) {
            kmsg::log(&format!("cannot spill the upper: {error:#}"));
        }
    }

    pub fn relay(&mut self, reply: Option<FsReply>) -> Result<()> {
        reply.map_or(Ok(()), |(request_id, result)| self.connection.reply(request_id, result))
    }

    /// Sends the replies to steps of a save. The containers thaw as soon as the changes are complete.
    pub fn relay_save_replies(&mut self, replies: Vec<FsReply>) -> Result<()> {
        for (request_id, result) in replies {
            if !result
                .as_ref()
                .is_ok_and(|response| response.changes.as_ref().is_some_and(|batch| !batch.is_complete))
            {
                self.set_frozen_for_save(false)?;
            }
            self.connection.reply(request_id, result)?;
        }
        Ok(())
    }

    /// Calls `work`, which reads, writes or closes the streams of the process `id`.
    pub fn use_streams<T>(
        &mut self,
        id: u32,
        work: impl FnOnce(&mut Runtime, &mut Outbox) -> T,
    ) -> Result<T> {
        if self.runtime.processes.get(id).is_none_or(Process::is_socket) {
            return Ok(work(&mut self.runtime, self.connection.outbox()));
        }
        self.use_pipes(work)
    }

    /// Calls `work`, which reads, writes or closes pipes. [`relay_during`] and [`PipeWatchdog`] say why that needs care.
    pub fn use_pipes<T>(&mut self, work: impl FnOnce(&mut Runtime, &mut Outbox) -> T) -> Result<T> {
        let _watch = self.pipe_watchdog.watch()?;
        match self.shares.as_mut().filter(|shares| !self.is_quiesced && shares.may_block_pipes()) {
            Some(shares) => {
                relay_during(shares, &mut self.connection, |outbox| work(&mut self.runtime, outbox))
            }
            None => Ok(work(&mut self.runtime, self.connection.outbox())),
        }
    }

    /// Stops or continues everything that writes to the uppers. Nothing waits until the processes have stopped,
    /// because a save reads on until it finds no more changes.
    pub fn set_frozen_for_save(&mut self, is_frozen: bool) -> Result<()> {
        if std::mem::replace(&mut self.is_frozen_for_save, is_frozen) == is_frozen {
            return Ok(());
        }
        if let Some(proxy) = self.runtime.processes.get(ROOTFS_PROXY).and_then(Process::pid) {
            sys::kill(proxy, if is_frozen { libc::SIGSTOP } else { libc::SIGCONT })?;
        }
        cgroup::set_all_frozen(is_frozen)
    }

    pub fn mount_shares(&mut self) -> Result<&mut Shares> {
        let shares = self.shares.take().map_or_else(Shares::mount, Ok)?;
        Ok(self.shares.insert(shares))
    }

    /// Keeps a container's uppers from outgrowing the room that the host has for them.
    pub fn limit_growth(&mut self, number: u32, room_bytes: u64) -> Result<()> {
        self.runtime.containers.get_mut(number)?.rootfs_mut().limit_growth(room_bytes)
    }
}
