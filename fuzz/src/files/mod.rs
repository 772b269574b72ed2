//! Fuzzes the file server, with requests from a client that had its files open before the gates were set.
//! This target needs root.
//!
//! The server runs with none of its usual confinement, so its own checks are all that keeps it in the share.

mod client;
mod recipe;
mod tree;

use std::thread;

use smolder_fuse::wire::op;
use zerocopy::IntoBytes;

use self::client::Client;
pub use self::recipe::seeds;
use self::recipe::{CONNECT, EACH_ID_IN_BODY, EACH_NODE, END, HOST_CHANGE, REPLAY, RESTORE};
use crate::recipe::patch;

const MAX_REQUESTS: usize = 64;
/// The nodes that the client has looked up, from ID 2 on. Each is its parent's ID and its name.
const NODES: [(u64, &str); 11] = [
    (1, "file"),
    (1, "sub"),
    (3, "ro"),
    (4, "file"),
    (1, "deny"),
    (6, "file"),
    (1, "other"),
    (1, "empty"),
    (1, "out"),
    (1, "leak"),
    (6, "link"),
];
/// The nodes below this ID are open, with handles from 1 on. The others are symbolic links.
const FIRST_LINK_NODE: u64 = 10;
/// The highest ID that is in use when an input begins.
const LAST_NODE: u8 = 12;

pub fn run(input: &[u8]) -> bool {
    // The tree is the root directory of a thread of its own, and disappears with that thread.
    let run_in_tree = || {
        tree::enter().unwrap();
        let [_open, protected @ ..] = tree::listen().unwrap();
        let before = tree::describe_protected_files();
        let Some(is_accepted) = send_requests(input) else { return false };
        assert_eq!(tree::describe_protected_files(), before);
        assert!(
            protected.iter().all(|listener| listener.accept().is_err()),
            "a protected socket was reached"
        );
        assert!(!tree::share_has_device());
        is_accepted
    };
    thread::scope(|scope| scope.spawn(run_in_tree).join().unwrap())
}

/// Sends the requests of an input, and returns whether all were accepted. Returns `None` if the input
/// forges a saved state, and that is refused.
fn send_requests(input: &[u8]) -> Option<bool> {
    let mut client = Client::start();
    open_files(&mut client);
    client.set_rules();
    let mut is_accepted = true;
    for request in input.split(|&byte| byte == END).take(MAX_REQUESTS) {
        let &[opcode, node, user, ref body @ ..] = request else { continue };
        match opcode.into() {
            RESTORE => client = client.restart(body)?,
            HOST_CHANGE => tree::change_from_host(node),
            REPLAY => client.replayed_event = node.into(),
            CONNECT => {
                is_accepted &= (1..32).filter(|&node| client.connect_socket(node, user.into())).count() > 0
            }
            opcode if opcode % 64 == op::SWITCH => client.switch(),
            opcode => {
                is_accepted &= send_request(&mut client, opcode % 64, node, user.cast_signed().into(), body)
            }
        }
    }
    client.stop();
    Some(is_accepted)
}

fn open_files(client: &mut Client) {
    for (node, (parent, name)) in (2..).zip(NODES) {
        client.call(op::LOOKUP, parent, 0, &[name.as_bytes(), b"\0"].concat()).unwrap();
        if node < FIRST_LINK_NODE {
            let flags = if matches!(name, "file" | "other") { libc::O_RDWR } else { libc::O_RDONLY };
            client.call(op::OPEN, node, 0, [flags, 0].as_bytes()).unwrap();
        }
    }
}

/// Sends a request once, or once for each ID if its node byte asks for that. Returns whether any was accepted.
fn send_request(client: &mut Client, opcode: u32, node_byte: u8, user: i32, body: &[u8]) -> bool {
    let node = u64::from(node_byte % 32);
    if node_byte < EACH_ID_IN_BODY {
        return client.call_and_check(opcode, node, user, body);
    }
    let mut is_accepted = false;
    for id in 1..=LAST_NODE {
        is_accepted |= if node_byte < EACH_NODE {
            let mut body = body.to_vec();
            patch(&mut body, 0, &[id]);
            client.call_and_check(opcode, node, user, &body)
        } else {
            client.call_and_check(opcode, id.into(), user, body)
        };
    }
    is_accepted
}
