//! The traffic-control requests that Smolder needs: an ingress qdisc, `u32` and `bpf` filters, and `mirred` actions.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use netlink_packet_core::Parseable;
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMessage, TcActionMessageAttribute, TcActionMirror,
    TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute, TcFilterU32, TcFilterU32Option,
    TcHandle, TcHeader, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcStats2, TcU32Key, TcU32Selector,
    TcU32SelectorFlags,
};
use smolder_bpf::Program;
use smolder_netlink::{CREATE, REPLACE, Socket, attribute};

use super::netlink::encode;

/// The handle of an ingress qdisc, which `tc` writes as `ffff:`.
const INGRESS_QDISC: TcHandle = TcHandle { major: 0xffff, minor: 0 };
const ETH_P_ALL: u16 = 3;
/// The kernel reports an action's times in clock ticks of this many milliseconds.
const MILLISECONDS_PER_TICK: u64 = 10;

/// A condition on one byte of a frame.
#[derive(Clone, Copy)]
pub(super) struct ByteMatch {
    /// The byte's offset from the network header. The Ethernet header has negative offsets.
    pub offset: i32,
    /// The bits of the byte that are compared.
    pub mask: u8,
    pub value: u8,
}

impl ByteMatch {
    pub(super) const fn equals(offset: i32, value: u8) -> Self {
        Self { offset, mask: 0xff, value }
    }

    /// Returns the condition as a `u32` key, which compares an aligned big-endian word.
    fn to_key(self) -> TcU32Key {
        let shift = 8 * (3 - self.offset.rem_euclid(4));
        let mut key = TcU32Key::default();
        key.off = self.offset & !3;
        key.mask = u32::from(self.mask) << shift;
        key.val = u32::from(self.value) << shift;
        key
    }
}

/// What a filter does with a matching frame. Each action sends the frame out of the link with the index `to`.
#[derive(Clone, Copy)]
pub(super) enum Action {
    /// Sends a copy, and passes the frame on to the next action.
    Mirror { to: u32 },
    /// Sends the frame itself.
    Redirect { to: u32 },
    /// Sends the frame itself. The action gets the index `counter`, by which [`read_counter`] finds it.
    CountedRedirect { to: u32, counter: u32 },
}

impl Action {
    /// Returns the action as a `mirred` action. `order` is its position in its filter, from 1.
    fn to_mirred(self, order: u16) -> TcAction {
        let mut mirred = TcMirror::default();
        let (Self::Mirror { to } | Self::Redirect { to } | Self::CountedRedirect { to, .. }) = self;
        mirred.ifindex = to;
        if let Self::Mirror { .. } = self {
            mirred.eaction = TcMirrorActionType::EgressMirror;
            mirred.generic.action = TcActionType::Pipe;
        } else {
            mirred.eaction = TcMirrorActionType::EgressRedir;
            mirred.generic.action = TcActionType::Stolen;
        }
        // The kernel chooses the index of an action whose index is left at 0.
        if let Self::CountedRedirect { counter, .. } = self {
            mirred.generic.index = counter;
        }
        let options = vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirred))];
        mirred_action(order, TcActionAttribute::Options(options))
    }
}

fn mirred_action(order: u16, attribute: TcActionAttribute) -> TcAction {
    let mut action = TcAction::default();
    action.tab = order;
    action.attributes = vec![TcActionAttribute::Kind(TcActionMirror::KIND.into()), attribute];
    action
}

/// Gives the link an ingress qdisc, to which filters can then be added.
pub(super) fn add_ingress_qdisc(socket: &Socket, link: u32) -> io::Result<()> {
    let header = TcHeader {
        index: link.cast_signed(),
        handle: INGRESS_QDISC,
        parent: TcHandle::INGRESS,
        ..TcHeader::default()
    };
    let message = TcMessage::from_parts(header, vec![TcAttribute::Kind("ingress".into())]);
    socket.request(libc::RTM_NEWQDISC, CREATE, &[&encode(&message)])
}

/// The ingress filters of one link that have one priority.
///
/// The kernel tries lower priorities first, and the filters of one priority in the order in which they were added.
#[derive(Clone, Copy)]
pub(super) struct Filters {
    pub link: u32,
    pub priority: u16,
}

impl Filters {
    fn header(self) -> TcHeader {
        TcHeader {
            index: self.link.cast_signed(),
            parent: INGRESS_QDISC,
            info: u32::from(self.priority) << 16 | u32::from(ETH_P_ALL.to_be()),
            ..TcHeader::default()
        }
    }

    /// Adds a filter for frames that meet all `conditions`. Without `actions`, a matching frame goes to the
    /// namespace's own network stack.
    pub(super) fn add(self, socket: &Socket, conditions: &[ByteMatch], actions: &[Action]) -> io::Result<()> {
        let mut selector = TcU32Selector::default();
        selector.flags = TcU32SelectorFlags::Terminal;
        selector.nkeys = conditions.len().try_into().expect("a filter has few conditions");
        selector.keys = conditions.iter().map(|condition| condition.to_key()).collect();

        let mut options = vec![TcOption::U32(TcFilterU32Option::Selector(selector))];
        if !actions.is_empty() {
            let actions = (1..).zip(actions).map(|(order, action)| action.to_mirred(order)).collect();
            options.push(TcOption::U32(TcFilterU32Option::Action(actions)));
        }
        let attributes = vec![TcAttribute::Kind(TcFilterU32::KIND.into()), TcAttribute::Options(options)];
        let message = TcMessage::from_parts(self.header(), attributes);
        socket.request(libc::RTM_NEWTFILTER, CREATE, &[&encode(&message)])
    }

    /// Makes `program` the only filter of this priority. An earlier program is replaced atomically.
    pub(super) fn set_program(self, socket: &Socket, program: &Program) -> io::Result<()> {
        const TCA_BPF_FD: u16 = 6;
        const TCA_BPF_FLAGS: u16 = 8;
        /// The program returns the verdict itself, and needs no action.
        const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

        let header = TcHeader { handle: TcHandle { major: 0, minor: 1 }, ..self.header() };
        let options = [
            attribute(TCA_BPF_FD, &program.as_fd().as_raw_fd().to_ne_bytes()),
            attribute(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
        ];
        let message = encode(&TcMessage::from_parts(header, vec![TcAttribute::Kind("bpf".into())]));
        socket.request(
            libc::RTM_NEWTFILTER,
            CREATE | REPLACE,
            &[&message, &attribute(libc::TCA_OPTIONS, &options.concat())],
        )
    }

    /// Removes the filters, if there are any.
    pub(super) fn clear(self, socket: &Socket) -> io::Result<()> {
        smolder_store::ignore_not_found(socket.request(libc::RTM_DELTFILTER, 0, &[&encode(&self.header())]))
    }
}

/// The statistics of an [`Action::CountedRedirect`].
pub(super) struct Counter {
    /// The bytes that the action has redirected.
    pub bytes: u64,
    /// The time since the action last redirected a frame, or else since it was added.
    pub idle: Duration,
}

/// Reads the statistics of the action with the index `counter`.
pub(super) fn read_counter(socket: &Socket, counter: u32) -> io::Result<Counter> {
    let action = mirred_action(1, TcActionAttribute::Index(counter));
    let mut request = TcActionMessage::default();
    request.attributes.push(TcActionMessageAttribute::Actions(vec![action]));
    let reply = socket.get(libc::RTM_GETACTION, &[&encode(&request)])?;
    let reply = TcActionMessage::parse(&reply[..]).map_err(io::Error::other)?;
    let counter = reply.attributes.iter().find_map(|attribute| match attribute {
        TcActionMessageAttribute::Actions(actions) => counter_of(actions.first()?),
        _ => None,
    });
    counter.ok_or(io::ErrorKind::InvalidData.into())
}

fn counter_of(action: &TcAction) -> Option<Counter> {
    let mut bytes = None;
    let mut idle_ticks = None;
    for attribute in &action.attributes {
        match attribute {
            TcActionAttribute::Stats(statistics) => {
                bytes = statistics.iter().find_map(|statistic| match statistic {
                    TcStats2::Basic(basic) => Some(basic.bytes),
                    _ => None,
                });
            }
            TcActionAttribute::Options(options) => {
                idle_ticks = options.iter().find_map(|option| match option {
                    TcActionOption::Mirror(TcActionMirrorOption::Tm(times)) => Some(times.lastuse),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    Some(Counter { bytes: bytes?, idle: Duration::from_millis(idle_ticks? * MILLISECONDS_PER_TICK) })
}
