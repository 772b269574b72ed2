//! Tells a container that goes on from a pod state if its spec now has another command or environment than its processes have.
//!
//! A difference is only a warning, because kubelet may have put the pod's name or address into the command or the environment.

use sha2::{Digest, Sha256};
use smolder_proto::Process;
use smolder_vm_snapshot::CommandDigests;

/// Only this many variables are compared, which bounds the size of a state's record.
const MAX_VARIABLES: usize = 4096;

pub fn digests_of(process: &Process) -> CommandDigests {
    CommandDigests {
        args: digest(&process.args.join("\0")),
        env: own_variables(process).map(digest).collect(),
    }
}

/// Returns a warning if `process` differs from the process whose digests are `running`.
pub fn describe_changes(running: &CommandDigests, process: &Process) -> Option<String> {
    let wanted = digests_of(process);
    let mut changes = Vec::from_iter((wanted.args != running.args).then_some("the command"));
    let changed = own_variables(process).filter(|variable| !running.env.contains(&digest(variable)));
    changes.extend(changed.map(|variable| variable.split('=').next().unwrap_or_default()));
    if changes.is_empty() && wanted.env.len() < running.env.len() {
        changes.push("the removal of a variable");
    }
    (!changes.is_empty()).then(|| {
        format!(
            "this container's processes go on from the last pod, so these changes do not reach them: {:.300}; naming the \
             container in smolder.resume.except applies the changes, but discards its processes and its own files",
            crate::text::printable(&changes.join(", "))
        )
    })
}

/// Leaves out the variables that every pod gets anew: its hostname, and the addresses of its namespace's Services.
fn own_variables(process: &Process) -> impl Iterator<Item = &str> {
    let is_own = |variable: &&str| {
        let (name, value) = variable.split_once('=').unwrap_or_default();
        let is_link = ["tcp", "udp", "sctp"].iter().any(|protocol| {
            (name.ends_with("_PORT")
                && value.split_once("://").is_some_and(|(scheme, _)| scheme == *protocol))
                || (name.contains("_PORT_") && name.contains(&format!("_{}", protocol.to_uppercase())))
        });
        name != "HOSTNAME" && !is_link && !name.ends_with("_SERVICE_HOST") && !name.contains("_SERVICE_PORT")
    };
    process.env.iter().map(String::as_str).filter(is_own).take(MAX_VARIABLES)
}

fn digest(text: &str) -> u32 {
    u32::from_le_bytes(*Sha256::digest(text).first_chunk().expect("a digest has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_changes_that_a_user_has_made_are_named() {
        let process = |args: &str, env: &str| {
            let words = |text: &str| text.split(' ').map(Into::into).collect();
            Process { args: words(args), env: words(env), ..Process::default() }
        };
        let running = digests_of(&process("serve", "A=1 WEB_PORT=80 HOSTNAME=one"));
        let links = "DB_SERVICE_HOST=a DB_SERVICE_PORT_SQL=1 DB_PORT=tcp://a:1 DB_PORT_1_TCP=tcp://a:1 DB_PORT_1_TCP_ADDR=a";
        assert_eq!(
            describe_changes(&running, &process("serve", &format!("WEB_PORT=80 A=1 HOSTNAME=two {links}"))),
            None
        );
        for (args, env, words) in [
            ("serve -v", "A=1 WEB_PORT=80", ": the command;"),
            ("serve", "A=1 WEB_PORT=81 B=secret", ": WEB_PORT, B;"),
            ("serve", "A=1", "removal"),
        ] {
            assert!(describe_changes(&running, &process(args, env)).unwrap().contains(words), "{args} {env}");
        }
    }
}
