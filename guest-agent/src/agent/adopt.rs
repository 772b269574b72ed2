//! Binds a frozen guest to a task that did not see it freeze: after a reboot, a rollback or a fork.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::thread::{
    LinkNameSpaceType, ThreadNameSpaceType, move_into_link_name_space, move_into_thread_name_spaces,
};
use smolder_proto::{Exited, Position, ROOTFS_PROXY, Reattach, Stream, to_host};

use super::{Agent, Gone};
use crate::process::Process;
use crate::sys;

impl Agent {
    pub(super) fn adopt(&mut self, adopt: &Reattach) -> Result<()> {
        self.shares.iter_mut().try_for_each(|shares| shares.start_over(&mut self.link))?;
        if let Some(server) = self.processes.get_mut(&ROOTFS_PROXY) {
            // It may be waiting for a bind mount, which only the agent can answer.
            server.pid().map_or(Ok(()), |pid| sys::kill(pid, libc::SIGKILL))?;
            server.disown();
        }
        let handover = |id| adopt.processes.iter().find(|handover| Some(handover.process) == id);
        for (number, first) in Vec::from_iter(self.containers.iter().map(|(&number, c)| (number, c.first))) {
            let Some(process) = handover(first).map(|handover| handover.renumbered) else {
                self.remove(number)?;
                continue;
            };
            let container = self.container(number)?;
            container.first = Some(process);
            container.clerk.iter_mut().for_each(|clerk| clerk.request = clerk.request.and(Some(0)));
            if let Some(status) = container.status {
                self.link.send(to_host::Kind::Exited(Exited { process, status }))?;
            }
        }

        // The task may give any low ID to a process of its own.
        let (mut unused, mut renumbered) = (ROOTFS_PROXY, BTreeMap::new());
        for (id, mut process) in std::mem::take(&mut self.processes) {
            let id = match handover(Some(id)) {
                _ if process.pidfd().is_none() => continue,
                Some(handover) => {
                    process.go_on(handover.renumbered, &handover.streams);
                    handover.renumbered
                }
                None => {
                    unused -= 1;
                    process.go_on(
                        unused,
                        &[Position { stream: Stream::Stdin.into(), ended: true, ..Position::default() }],
                    );
                    process.container = None;
                    unused
                }
            };
            renumbered.insert(id, process);
        }
        self.processes = renumbered;

        if !adopt.hostname.is_empty() {
            self.set_hostname(&adopt.hostname).context("cannot set the hostname")?;
        }
        if adopt.keeps_network { Ok(()) } else { self.network.leave() }
    }

    /// A container that has ended has none.
    fn set_hostname(&self, name: &str) -> Result<()> {
        let Ok(first) = self.first_of(0).and_then(|first| Process::pidfd(first).context(Gone)) else {
            return Ok(());
        };
        let own = File::open("/proc/self/ns/uts")?;
        move_into_thread_name_spaces(first, ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME)?;
        let set = rustix::system::sethostname(name.as_bytes());
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::HostNameAndNISDomainName))?;
        Ok(set?)
    }
}
