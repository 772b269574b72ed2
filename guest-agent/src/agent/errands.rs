//! Passes errands to a container's clerk, and its answers back.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use smolder_proto::{FsRequest, fs_request};

use super::Agent;
use crate::clerk::Clerk;

impl Agent {
    pub(super) fn delegate(&mut self, request: u64, number: u32, errand: FsRequest) -> Result<()> {
        if matches!(errand.kind, Some(fs_request::Kind::Stage(_) | fs_request::Kind::Attach(_))) {
            self.mount_shares()?;
        }
        let container = self.container(number)?;
        let namespace = container.namespace.as_ref().map_or(0, |file| file.as_raw_fd().cast_unsigned());
        let clerk = container.clerk.take().map_or_else(|| Clerk::start(number), Ok)?;
        container.clerk.insert(clerk).send(request, &FsRequest { namespace, ..errand })
    }

    pub(super) fn hear_clerk(&mut self, number: u32) -> Result<()> {
        let container = self.container(number)?;
        let Some(clerk) = &mut container.clerk else { return Ok(()) };
        let (request, outcome) = match clerk.hear() {
            Ok(None) => return Ok(()),
            Ok(Some(outcome)) => (clerk.request.take(), outcome),
            Err(error) => {
                let (request, keeps_gates, clerk) =
                    (clerk.request, clerk.keeps_gates, container.clerk.take());
                // They have gone with it.
                if keeps_gates {
                    container.cgroup.kill()?;
                }
                self.dismiss(clerk);
                (request, Err(error))
            }
        };
        request.filter(|&request| request > 0).map_or(Ok(()), |request| self.reply(request, outcome))
    }

    /// It may be waiting for a bind mount, so it is reaped when a later one goes.
    pub(super) fn dismiss(&mut self, clerk: Option<Clerk>) {
        self.dismissed.extend(clerk.map(|clerk| clerk.pidfd));
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        self.dismissed.retain(|pidfd| matches!(waitid(WaitId::PidFd(pidfd.as_fd()), options), Ok(None)));
    }
}
