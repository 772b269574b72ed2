//! Follows the node's connections to a pod, and keeps which probes have last succeeded. A TCP probe
//! sends nothing, and an HTTP probe names kubelet as its agent. This file has no effects.
//!
//! A probe that fails counts as traffic, so a pod never sleeps through its own bad health.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::segment::{Reply, Segment};

/// A connection that is older is no probe.
const LONGEST: Duration = Duration::from_secs(10);
const MOST: usize = 1024;
const MAX_PATH: usize = 1024;

#[derive(Default)]
pub struct Ledger {
    /// By the node's end and the pod's.
    flows: HashMap<(SocketAddr, SocketAddr), (Instant, Stage)>,
    ports: HashSet<SocketAddr>,
    paths: HashSet<(SocketAddr, String)>,
    /// Kubelet has spoken something other than HTTP to these, which only the guest can answer.
    opaque: HashSet<SocketAddr>,
}

#[derive(Clone, PartialEq)]
enum Stage {
    Connecting,
    Open,
    Asked(String),
    /// The guest has answered a probe.
    Done,
    /// The guest knows nothing of it. Whether its end has been sent.
    StoodIn(bool),
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It waits for the guest, and wakes it.
    Pass,
    Answer(Vec<u8>),
    Wake(Vec<u8>),
    Ignore,
}

/// A whole request's path, and whether it is a probe's.
fn request(bytes: &[u8]) -> Option<(&str, bool)> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(bytes).ok().filter(httparse::Status::is_complete)?;
    let names_kubelet =
        |header: &httparse::Header| header.name == "User-Agent" && header.value.starts_with(b"kube-probe/");
    Some((request.path.filter(|path| path.len() <= MAX_PATH)?, request.headers.iter().any(names_kubelet)))
}

/// As kubelet judges. The status line may be all that has come, and not even all of that.
fn is_success(response: &[u8]) -> bool {
    response.starts_with(b"HTTP/1.") && matches!(response.get(9), Some(b'2' | b'3'))
}

impl Ledger {
    fn begin(&mut self, segment: &Segment, now: Instant, stage: Stage) -> bool {
        self.flows.retain(|_, (began, _)| now < *began + LONGEST);
        let has_room = self.flows.len() < MOST;
        self.flows.extend(has_room.then_some(((segment.node, segment.pod), (now, stage))));
        has_room
    }

    fn stage(&mut self, segment: &Segment, now: Instant) -> Option<&mut Stage> {
        let (began, stage) = self.flows.get_mut(&(segment.node, segment.pod))?;
        (now < *began + LONGEST).then_some(stage)
    }

    /// Takes a segment that passed to or from the guest.
    pub fn is_traffic(
        &mut self,
        segment: &Segment,
        now: Instant,
        is_kubelets: impl FnOnce() -> bool,
    ) -> bool {
        let (tcp, pod) = (&segment.tcp, segment.pod);
        if segment.is_from_node && tcp.syn() && !tcp.ack() {
            return !self.begin(segment, now, Stage::Connecting);
        }
        let Some(stage) = self.stage(segment, now).cloned() else { return true };
        let (payload, ends) = (tcp.payload(), tcp.fin() || tcp.rst());
        let next = match (stage, segment.is_from_node) {
            (stage @ Stage::StoodIn(_), _) => Some(stage),
            (Stage::Connecting, _) if ends => {
                self.ports.remove(&pod);
                None
            }
            (Stage::Connecting, false) => Some(Stage::Open),
            (stage, true) if !payload.is_empty() => match (stage, request(payload)) {
                (Stage::Connecting | Stage::Open, Some((path, true))) => Some(Stage::Asked(path.into())),
                (sent_again, Some((_, true))) => Some(sent_again),
                (_, None) if is_kubelets() => {
                    self.opaque.insert(pod);
                    None
                }
                _ => None,
            },
            (Stage::Open, _) if ends => Some(self.learn(pod, None)),
            (Stage::Asked(path), false) if is_success(payload) => Some(self.learn(pod, Some(path))),
            (Stage::Asked(path), _) if ends || !payload.is_empty() => {
                self.paths.remove(&(pod, path));
                None
            }
            (stage, _) => Some(stage),
        };
        let key = (segment.node, pod);
        match next {
            Some(next) => self.flows.entry(key).and_modify(|(_, stage)| *stage = next),
            None => return self.flows.remove(&key).is_some(),
        };
        false
    }

    pub fn forget_successes(&mut self) {
        (self.ports, self.paths) = Default::default();
    }

    fn learn(&mut self, pod: SocketAddr, path: Option<String>) -> Stage {
        if self.ports.len() + self.paths.len() >= MOST {
            self.forget_successes();
        }
        self.ports.insert(pod);
        self.paths.extend(path.map(|path| (pod, path)));
        Stage::Done
    }

    /// Takes a segment that the node sent to a sleeping guest.
    pub fn stand_in(
        &mut self,
        segment: &Segment,
        now: Instant,
        mut is_kubelets: impl FnMut() -> bool,
    ) -> Verdict {
        let (tcp, pod) = (&segment.tcp, segment.pod);
        let opens = tcp.syn() && !tcp.ack();
        if opens
            && self.ports.contains(&pod)
            && !self.opaque.contains(&pod)
            && is_kubelets()
            && self.begin(segment, now, Stage::StoodIn(false))
        {
            return Verdict::Answer(segment.reply(Reply::Accept));
        }
        let is_closed = match self.stage(segment, now).filter(|_| !opens) {
            Some(Stage::StoodIn(is_closed)) => {
                let was_closed = *is_closed;
                *is_closed |= tcp.fin() || tcp.rst() || !tcp.payload().is_empty();
                was_closed
            }
            Some(Stage::Done) if tcp.payload().is_empty() => return Verdict::Ignore,
            _ => {
                self.is_traffic(segment, now, is_kubelets);
                return Verdict::Pass;
            }
        };
        let respond = |head: &str| {
            let response = format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            segment.reply(Reply::Close(response.as_bytes()))
        };
        match (tcp.payload(), request(tcp.payload())) {
            ([], _) if !tcp.fin() => Verdict::Ignore,
            ([], _) => {
                Verdict::Answer(segment.reply(if is_closed { Reply::Acknowledge } else { Reply::Close(&[]) }))
            }
            (_, Some((path, true))) if self.paths.contains(&(pod, path.into())) => {
                Verdict::Answer(respond("200 OK"))
            }
            // It is for the guest, as a preStop hook is. Kubelet asks again, and that connection waits.
            (_, other) => {
                self.ports.remove(&pod);
                self.opaque.extend(other.is_none().then_some(pod));
                Verdict::Wake(match other {
                    Some((path, _)) => respond(&format!("307 Temporary Redirect\r\nLocation: {path}")),
                    None => segment.reply(Reply::Reset),
                })
            }
        }
    }

    /// Until when to wait for the connections that have had no answer: all, and those that the guest does not know.
    pub fn open_until(&self) -> [Option<Instant>; 2] {
        let until = |is_open: fn(&Stage) -> bool| {
            self.flows.values().filter(|(_, stage)| is_open(stage)).map(|&(began, _)| began + LONGEST).max()
        };
        [
            until(|stage| !matches!(stage, Stage::Done | Stage::StoodIn(_))),
            until(|stage| *stage == Stage::StoodIn(false)),
        ]
    }
}
