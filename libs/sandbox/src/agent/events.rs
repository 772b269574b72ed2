//! What the guest agent reports without being asked.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smolder_proto::{SharesPort, SocketConnection};
use tokio::sync::{mpsc, watch};

#[derive(Debug, PartialEq)]
pub enum AgentEvent {
    /// A process has exited. This comes at most once for each process.
    Exited { process: u32, status: u32 },
    /// The guest's kernel has killed a process for lack of memory. Bit N is set if that happened in container N.
    OutOfMemory { containers: u32 },
    /// The uppers have changed since they were saved. The save is urgent if a process is waiting for it.
    SaveWanted { is_urgent: bool },
    /// The connection was lost, or was ended because the guest broke the protocol.
    Disconnected(String),
}

/// A connection that the guest wants for its shares. The sandbox's owner has no part in it.
pub enum ShareRequest {
    Direct(SharesPort),
    Socket(SocketConnection),
}

/// Counts the guests that a link has had. A rollback or a reset replaces the guest, and a wake does not.
type Generation = u64;

/// The receiving end of a link's events. It drops the exits and disconnections of a guest that has since been
/// replaced, and it merges a flood of OOM kills, or of requests for a save, into one event.
pub struct AgentEvents {
    queue: mpsc::UnboundedReceiver<(Generation, AgentEvent)>,
    shared: Arc<Shared>,
}

/// The sending end of a link's events, for one guest.
#[derive(Clone)]
pub(super) struct EventSender {
    queue: mpsc::UnboundedSender<(Generation, AgentEvent)>,
    generation: Generation,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    generation: AtomicU64,
    out_of_memory: watch::Sender<u32>,
    /// If a save is wanted, whether it is urgent.
    save_wanted: watch::Sender<Option<bool>>,
}

pub(super) fn channel() -> (EventSender, AgentEvents) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let shared = Arc::<Shared>::default();
    (
        EventSender { queue: sender, generation: 0, shared: Arc::clone(&shared) },
        AgentEvents { queue: receiver, shared },
    )
}

impl EventSender {
    pub fn send(&self, event: AgentEvent) {
        let _ = self.queue.send((self.generation, event));
    }

    pub fn send_out_of_memory(&self, container: u32) {
        self.shared.out_of_memory.send_modify(|containers| *containers |= 1_u32.unbounded_shl(container));
    }

    pub fn send_save_wanted(&self, is_urgent: bool) {
        self.shared.save_wanted.send_modify(|wanted| *wanted = (*wanted).max(Some(is_urgent)));
    }

    /// Switches to a new guest. Events that are queued, and those that earlier clones of this sender still send,
    /// are discarded.
    pub fn next_generation(&mut self) {
        self.generation += 1;
        self.shared.generation.store(self.generation, Ordering::Relaxed);
    }
}

impl AgentEvents {
    /// Waits for the next event. No event is lost if the future is dropped.
    pub async fn next(&mut self) -> AgentEvent {
        let mut out_of_memory = self.shared.out_of_memory.subscribe();
        let mut save_wanted = self.shared.save_wanted.subscribe();
        loop {
            let (generation, event) = tokio::select! {
                // An OOM kill is reported before the exit that it caused.
                biased;
                true = async { out_of_memory.wait_for(|&containers| containers != 0).await.is_ok() } => {
                    return AgentEvent::OutOfMemory { containers: self.shared.out_of_memory.send_replace(0) };
                }
                Some(queued) = self.queue.recv() => queued,
                true = async { save_wanted.wait_for(Option::is_some).await.is_ok() } => {
                    let is_urgent = self.shared.save_wanted.send_replace(None) == Some(true);
                    return AgentEvent::SaveWanted { is_urgent };
                }
            };
            if generation == self.shared.generation.load(Ordering::Relaxed) {
                return event;
            }
        }
    }
}
