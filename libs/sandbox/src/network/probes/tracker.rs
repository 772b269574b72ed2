//! Follows the node's connections to a pod, and remembers which probes last succeeded. This module does no I/O.
//!
//! A TCP probe is a connection on which the node sends no data. An HTTP probe is a request whose user agent is
//! `kube-probe`. A probe that fails counts as traffic, so a pod whose probes fail stays awake, and the responder
//! never reports it as healthy.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::segment::{Reply, Segment};

/// A connection that lasts longer than this is not a probe.
const MAX_PROBE_DURATION: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 1024;
/// The most successful ports and paths that are remembered, in total.
const MAX_SUCCESSES: usize = 1024;
const MAX_PATH_BYTES: usize = 1024;
const MAX_HEADERS: usize = 64;

/// What is known about the probes of one pod.
#[derive(Default)]
pub(super) struct ProbeTracker {
    /// The connections that may be probes, by the node's end and the pod's end.
    connections: HashMap<(SocketAddr, SocketAddr), Connection>,
    /// The pod's ports on which a probe has succeeded. The responder accepts connections to these.
    healthy_ports: HashSet<SocketAddr>,
    /// The ports and paths whose last HTTP probe succeeded.
    healthy_paths: HashSet<(SocketAddr, String)>,
    /// The ports on which kubelet has spoken something other than HTTP, which only the guest can answer.
    non_http_ports: HashSet<SocketAddr>,
}

struct Connection {
    /// The time after which the connection cannot be a probe.
    deadline: Instant,
    state: State,
}

#[derive(Clone, PartialEq)]
enum State {
    /// The node has sent its SYN to the guest.
    Connecting,
    /// The guest has accepted the connection.
    Established,
    /// The node has sent the guest an HTTP probe for this path.
    Requested(String),
    /// The guest has passed the probe.
    Succeeded,
    /// The responder has accepted the connection, which the guest does not know.
    ResponderOpen,
    /// The responder has ended the connection, or the node has reset it.
    ResponderClosed,
}

/// What to do with a segment that the node sent to a suspended guest.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// Queue the segment for the guest, which wakes the guest.
    Pass,
    /// Send this frame to the node.
    Answer(Vec<u8>),
    /// Send this frame to the node, and wake the guest.
    Wake(Vec<u8>),
    /// Drop the segment.
    Ignore,
}

/// The times until which unanswered connections may still be probes.
#[derive(Clone, Copy, Default)]
pub(super) struct Deadlines {
    /// The latest deadline of the connections that wait for the guest's answer.
    pub guest: Option<Instant>,
    /// The latest deadline of the connections that the responder has accepted and not yet answered.
    pub responder: Option<Instant>,
}

struct HttpRequest<'a> {
    path: &'a str,
    is_probe: bool,
}

impl<'a> HttpRequest<'a> {
    /// Parses a payload that holds the complete head of an HTTP request.
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(payload).ok().filter(httparse::Status::is_complete)?;
        let path = request.path.filter(|path| path.len() <= MAX_PATH_BYTES)?;
        let is_probe = request
            .headers
            .iter()
            .any(|header| header.name == "User-Agent" && header.value.starts_with(b"kube-probe/"));
        Some(Self { path, is_probe })
    }
}

/// Returns whether kubelet takes `response` as a success, which is any 2xx or 3xx status. Only the status code's
/// first digit is needed, because the segment may end before the status line does.
fn is_success(response: &[u8]) -> bool {
    response.starts_with(b"HTTP/1.") && matches!(response.get("HTTP/1.1 ".len()), Some(b'2' | b'3'))
}

/// Builds the frame of an HTTP response without a body. `head` is the status, and any further header lines.
fn http_response(request: &Segment, head: &str) -> Vec<u8> {
    let response = format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    request.reply(Reply::Close(response.as_bytes()))
}

impl ProbeTracker {
    /// Begins to track the segment's connection. Returns `false` if too many connections are tracked.
    fn track(&mut self, segment: &Segment, now: Instant, state: State) -> bool {
        self.connections.retain(|_, connection| now < connection.deadline);
        if self.connections.len() >= MAX_CONNECTIONS {
            return false;
        }
        let connection = Connection { deadline: now + MAX_PROBE_DURATION, state };
        self.connections.insert((segment.node, segment.pod), connection);
        true
    }

    /// Returns the state of the segment's connection, if the connection may still be a probe.
    fn state_mut(&mut self, segment: &Segment, now: Instant) -> Option<&mut State> {
        let connection = self.connections.get_mut(&(segment.node, segment.pod))?;
        (now < connection.deadline).then_some(&mut connection.state)
    }

    /// Tracks a segment that passed to or from the guest, and returns whether the segment is real traffic.
    pub(super) fn observe(
        &mut self,
        segment: &Segment,
        now: Instant,
        is_from_kubelet: impl FnOnce() -> bool,
    ) -> bool {
        if segment.is_from_node && segment.opens_connection() {
            return !self.track(segment, now, State::Connecting);
        }
        let Some(state) = self.state_mut(segment, now).cloned() else { return true };
        let key = (segment.node, segment.pod);
        match self.next_state(state, segment, is_from_kubelet) {
            Some(next) => {
                self.connections.entry(key).and_modify(|connection| connection.state = next);
                false
            }
            None => {
                self.connections.remove(&key);
                true
            }
        }
    }

    /// Returns a connection's state after `segment`, or `None` if the connection is traffic or a failed probe.
    /// Records what the segment shows about the pod's health.
    fn next_state(
        &mut self,
        state: State,
        segment: &Segment,
        is_from_kubelet: impl FnOnce() -> bool,
    ) -> Option<State> {
        let pod = segment.pod;
        let payload = segment.tcp.payload();
        let ends = segment.ends_connection();
        match state {
            State::ResponderOpen | State::ResponderClosed => Some(state),
            State::Connecting if ends => {
                self.healthy_ports.remove(&pod);
                None
            }
            State::Connecting if !segment.is_from_node => Some(State::Established),
            _ if segment.is_from_node && !payload.is_empty() => match HttpRequest::parse(payload) {
                Some(HttpRequest { path, is_probe: true }) => match state {
                    State::Connecting | State::Established => Some(State::Requested(path.into())),
                    // The node has retransmitted its request.
                    _ => Some(state),
                },
                Some(_) => None,
                None => {
                    if is_from_kubelet() {
                        self.non_http_ports.insert(pod);
                    }
                    None
                }
            },
            State::Established if ends => {
                self.record_success(pod, None);
                Some(State::Succeeded)
            }
            State::Requested(path) if !segment.is_from_node && is_success(payload) => {
                self.record_success(pod, Some(path));
                Some(State::Succeeded)
            }
            State::Requested(path) if ends || !payload.is_empty() => {
                self.healthy_paths.remove(&(pod, path));
                None
            }
            _ => Some(state),
        }
    }

    /// Forgets which probes have succeeded, so that the guest must answer each of them again.
    pub(super) fn forget_successes(&mut self) {
        self.healthy_ports = HashSet::new();
        self.healthy_paths = HashSet::new();
    }

    fn record_success(&mut self, pod: SocketAddr, path: Option<String>) {
        if self.healthy_ports.len() + self.healthy_paths.len() >= MAX_SUCCESSES {
            self.forget_successes();
        }
        self.healthy_ports.insert(pod);
        if let Some(path) = path {
            self.healthy_paths.insert((pod, path));
        }
    }

    /// Decides what the responder does with a segment that the node sent to the suspended guest.
    pub(super) fn respond(
        &mut self,
        segment: &Segment,
        now: Instant,
        mut is_from_kubelet: impl FnMut() -> bool,
    ) -> Verdict {
        let opens = segment.opens_connection();
        if opens
            && self.healthy_ports.contains(&segment.pod)
            && !self.non_http_ports.contains(&segment.pod)
            && is_from_kubelet()
            && self.track(segment, now, State::ResponderOpen)
        {
            return Verdict::Answer(segment.reply(Reply::Accept));
        }
        let has_payload = !segment.tcp.payload().is_empty();
        let was_closed = match self.state_mut(segment, now).filter(|_| !opens) {
            Some(State::ResponderClosed) => true,
            Some(state @ State::ResponderOpen) => {
                if has_payload || segment.ends_connection() {
                    *state = State::ResponderClosed;
                }
                false
            }
            // The node is closing a probe that the guest answered before it was suspended. It repeats its FIN until
            // that is acknowledged, and a late repetition would wake the guest.
            Some(State::Succeeded) if !has_payload => true,
            _ => {
                self.observe(segment, now, is_from_kubelet);
                return Verdict::Pass;
            }
        };
        if has_payload {
            self.answer_request(segment)
        } else if segment.tcp.fin() {
            Verdict::Answer(segment.reply(if was_closed { Reply::Acknowledge } else { Reply::Close(&[]) }))
        } else {
            Verdict::Ignore
        }
    }

    /// Answers the data that kubelet sent on a connection which the responder has accepted.
    fn answer_request(&mut self, segment: &Segment) -> Verdict {
        let pod = segment.pod;
        let request = HttpRequest::parse(segment.tcp.payload());
        if let Some(HttpRequest { path, is_probe: true }) = request
            && self.healthy_paths.contains(&(pod, path.into()))
        {
            return Verdict::Answer(http_response(segment, "200 OK"));
        }
        // Only the guest can answer any other request, such as a preStop hook. A redirect or a reset makes kubelet
        // connect again, and that connection waits for the guest because the port is not marked healthy.
        self.healthy_ports.remove(&pod);
        match request {
            Some(HttpRequest { path, .. }) => {
                Verdict::Wake(http_response(segment, &format!("307 Temporary Redirect\r\nLocation: {path}")))
            }
            None => {
                self.non_http_ports.insert(pod);
                Verdict::Wake(segment.reply(Reply::Reset))
            }
        }
    }

    /// Returns until when the connections that have had no answer may be probes.
    pub(super) fn deadlines(&self) -> Deadlines {
        let mut deadlines = Deadlines::default();
        for connection in self.connections.values() {
            let latest = match connection.state {
                State::Connecting | State::Established | State::Requested(_) => &mut deadlines.guest,
                State::ResponderOpen => &mut deadlines.responder,
                State::Succeeded | State::ResponderClosed => continue,
            };
            *latest = (*latest).max(Some(connection.deadline));
        }
        deadlines
    }
}
