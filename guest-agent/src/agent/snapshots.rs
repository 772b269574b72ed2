//! Carries out the requests that come before and after a snapshot.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use smolder_proto::{FindPendingWork, QUIESCE_RESERVE, Reattach, Response, Wake};

use super::{Guest, requests};
use crate::error::Gone;
use crate::pending_work::Facts;
use crate::saves::Saves;
use crate::{bake, kmsg, memory, sys};

pub fn find_pending_work(guest: &mut Guest, request_id: u64, request: FindPendingWork) -> Result<()> {
    cancel_search(guest)?;
    guest.timeouts.expect_standby();
    let facts = Facts {
        pids: guest.runtime.containers.pids(),
        relays_a_connection: guest.runtime.processes.has_connection(),
        lock_waits: guest.lock_watch.prepare_search(&guest.runtime.containers),
        clock_stops_in_sleep: guest.clock.stops_in_sleep(),
    };
    guest.search.start(request_id, request, &facts)
}

pub fn find_lock_waits(guest: &mut Guest, request_id: u64) -> Result<()> {
    cancel_search(guest)?;
    guest.search.start_for_lock_waits(request_id, &guest.lock_watch.prepare_search(&guest.runtime.containers))
}

fn cancel_search(guest: &mut Guest) -> Result<()> {
    let reply = guest.search.cancel();
    guest.relay(reply)
}

pub fn freeze(guest: &mut Guest, request_id: u64) -> Result<()> {
    // No reply may be on its way when a snapshot cuts the connection.
    cancel_search(guest)?;
    guest.runtime.containers.freeze()?;
    guest.runtime.containers.saves_mut().for_each(|saves| saves.sync_calls_mut().restart_all());
    guest.pending_freeze = Some(request_id);
    guest.is_frozen = true;
    Ok(())
}

pub fn quiesce(guest: &mut Guest, files: &[String]) -> Result<Response> {
    guest.is_quiesced = true;
    if guest.runtime.containers.is_empty() {
        guest.free_bytes_at_snapshot = memory::free_bytes()?;
        return Ok(Response::default());
    }
    for (_, process) in guest.runtime.processes.iter_mut() {
        process.pump_outputs(guest.connection.outbox(), QUIESCE_RESERVE)?;
    }
    guest.timeouts.find(|| guest.runtime.containers.pids());
    // The kernel drops only clean pages, so the dirty pages are written first.
    guest.disks.sync()?;
    guest.free_bytes_at_snapshot = memory::shrink_caches().context("cannot drop the caches")?;
    guest.disks.freeze()?;
    if files.is_empty() { Ok(Response::default()) } else { requests::inspect(guest, 0, files, true) }
}

pub fn bake(guest: &mut Guest) -> Result<Response> {
    let report = guest.runtime.bake()?;
    if let Some(shares) = &mut guest.shares {
        shares.scrub();
    }
    guest.runtime.containers.saves_mut().for_each(Saves::scrub);
    bake::overwrite_freed_memory().context("cannot clear the freed memory")?;
    Ok(report)
}

/// Binds the frozen guest to a task that did not see it freeze: after a reboot, a rollback or a fork.
pub fn reattach(guest: &mut Guest, request: &Reattach) -> Result<()> {
    guest.has_failed_to_reattach = true;
    if let Some(shares) = &mut guest.shares {
        shares.restart(&mut guest.connection)?;
    }
    guest.runtime.reattach(&request.processes, guest.connection.outbox())?;
    for (_, container) in guest.runtime.containers.iter_mut() {
        container.reattach_uppers(request)?;
    }
    if !request.hostname.is_empty() {
        guest.runtime.set_hostname(&request.hostname).context("cannot set the hostname")?;
    }
    if !request.keeps_network {
        guest.network.remove_nics()?;
    }
    guest.has_failed_to_reattach = false;
    Ok(())
}

pub fn wake(guest: &mut Guest, wake: Wake) -> Result<()> {
    ensure!(!guest.has_failed_to_reattach, "the guest could not be bound to its task");
    guest.clock.set(wake.unix_nanos)?;
    sys::reseed(guest.random.as_fd(), wake.entropy[..].try_into()?).context("cannot reseed")?;
    guest.disks.thaw();
    for request in wake.deferred {
        if let Err(error) = requests::serve(guest, request)
            && !error.is::<Gone>()
        {
            kmsg::log(&format!("{error:#}"));
        }
    }
    guest.runtime.containers.saves_mut().for_each(Saves::forget_report);
    guest.is_quiesced = false;
    guest.pending_freeze = None;
    if !wake.stay_frozen {
        guest.is_frozen = false;
        guest.timeouts.shorten();
        guest.runtime.containers.thaw()?;
    }
    Ok(())
}
