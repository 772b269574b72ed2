//! The simulated host of one test: its source of delays and failures, and its record of what the sandbox has done.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};

use crate::error::{Error, Result};
use crate::frontend::TaskEvent;

thread_local! {
    static WORLD: RefCell<World> = RefCell::default();
}

/// Reads or changes the world of the test on this thread.
pub fn world<T>(access: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(access)
}

#[derive(Default)]
pub struct World {
    pub random: fastrand::Rng,
    /// The chance that a step of the backend fails.
    pub failure_percent: u8,
    /// Opening or reading a checkpoint waits for ever, as for a lock that another program holds.
    pub are_checkpoints_locked: bool,
    /// Every suspend fails and leaves the guest running, as on a full disk.
    pub do_suspends_fail: bool,
    /// The number of backends that have been created and not released.
    pub hosts: usize,
    /// The number of VMs that exist.
    pub vms: usize,
    pub restores: usize,
    /// The guest IDs of the processes that run, in the present guest or in its snapshot.
    pub processes: BTreeSet<u32>,
    /// A snapshot is on disk that the container's next task would continue.
    pub has_suspended_vm: bool,
    /// The guest has run since its files were last saved or suspended with it.
    pub has_unsaved_files: bool,
    /// The way to the present guest.
    pub guest: Option<mpsc::UnboundedSender<GuestCommand>>,
    /// This is notified when a packet arrives for a suspended guest.
    pub packet: Rc<Notify>,
    /// This is notified when the sandbox's helper processes are killed, as by a shutdown of the host.
    pub helpers_killed: Rc<Notify>,
    pub events: Vec<(String, TaskEvent)>,
}

/// Something that a test makes happen in the guest.
pub enum GuestCommand {
    /// The process with this guest ID exits with this status.
    Exit(u32, u32),
    /// The guest answers nothing for this long.
    Stall(Duration),
    /// The VMM dies.
    Crash,
}

pub fn tell_guest(command: GuestCommand) {
    world(|world| world.guest.as_ref().map(|guest| guest.send(command).ok()));
}

/// Takes a random time, as a step of the real backend would.
pub async fn delay() {
    tokio::time::sleep(Duration::from_millis(world(|world| world.random.u64(1..300)))).await;
}

/// Takes a random time, and may then fail.
pub async fn step() -> Result<()> {
    delay().await;
    let fails = world(|world| world.random.u8(..100) < world.failure_percent);
    if fails { Err(Error::Vmm("an injected failure".into())) } else { Ok(()) }
}
