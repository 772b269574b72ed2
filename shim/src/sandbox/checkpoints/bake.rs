//! Bakes a template: a copy of the guest runs, with its containers frozen and no network, only to be cleaned.
//!
//! The copy needs the sandbox's jail and taps, so the sandbox sleeps meanwhile. Its own snapshot is only read.

use std::io;
use std::time::Instant;

use smolder_proto::control::CheckpointResponse;
use smolder_proto::{Bake, Response, request};
use smolder_vm_snapshot::Checkpoint;

use crate::activity::WakeReason;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result, blocking, printable};
use crate::sandbox::Phase;
use crate::sandbox::owner::Sandbox;
use crate::vm::{Occasion, Snapshot, Timings, Unslept, Vm};

impl Sandbox {
    pub(super) async fn bake(&mut self, made: &mut CheckpointResponse) -> Result<Checkpoint> {
        if self.stores() > 0 || self.beginning.root.swap_bytes > 0 {
            let what = "baking a sandbox with swap, a volume or its upper on disk, where what is removed would linger";
            return Err(Error::Unsupported(what.into()));
        }
        let (was_running, stopped) = (self.phase() == Phase::Running, Instant::now());
        if was_running {
            self.fall_asleep("bake").await?;
            self.enter(Phase::Standby);
        }
        let cleaned = async {
            let draft = self.draft(made).await?;
            self.network.set_link_up(false).await?;
            let report = self.clean(&draft).await;
            self.network.set_link_up(true).await.and(report).map(|report| (draft, report))
        };
        let cleaned = cleaned.await;
        if was_running {
            self.wake(WakeReason::Request).await?;
            made.stop_micros = stopped.elapsed().as_micros().try_into().unwrap_or(u64::MAX);
        }
        let (draft, report) = cleaned?;
        let quote = |texts: Vec<String>| texts.iter().take(1000).map(|text| printable(text)).collect();
        (made.removed, made.removed_count, made.warnings) =
            (quote(report.removed), report.removed_count, quote(report.warnings));
        // The agent cannot enter one without a request to the host, which it would have to pass on itself.
        let staged = self.storage.fittings.staged.iter().map(|path| {
            printable(&format!(
                "{} is staged and is not cleaned: every clone has its changes",
                path.display()
            ))
        });
        made.warnings.splice(..0, staged);
        if !draft.files.knows_free_pages().context("read the snapshot")? {
            return Err(Error::Unsupported(
                "baking with this guest kernel, whose freed memory it cannot find".into(),
            ));
        }
        let finished = blocking(move || {
            let memory = draft.files.merge()?;
            memory.punch_free_pages(|| false).and_then(|()| memory.punch_zero_pages())?;
            draft.files.commit_merge(&memory)?;
            io::Result::Ok(draft)
        });
        finished.await.context("store the template")
    }

    /// Leaves the draft with the changes that cleaning made.
    async fn clean(&self, draft: &Checkpoint) -> Result<Response> {
        let timeouts = &self.config.timeouts;
        let ((link, _inbox), mut snapshot) =
            (AgentClient::new(timeouts.snapshot.0), Snapshot::new(draft.files.0.clone()));
        let mut vm = Vm::restore(&snapshot, &self.host, &link, &mut Timings::start()).await?;
        let cleaned = async {
            let report = link.call(request::Kind::Bake(Bake {})).await?;
            let dumped =
                vm.dump(Occasion { snapshot: &mut snapshot, host: &self.host, link: &link, timeouts }).await;
            dumped.map(|()| report).map_err(|(Unslept::Running(error) | Unslept::Lost(error))| error)
        };
        let cleaned = cleaned.await;
        vm.end().await;
        cleaned
    }
}
