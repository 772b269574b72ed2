//! Bakes a template: a copy of the guest runs, with its containers frozen and no network, only to be cleaned.
//!
//! The copy needs the sandbox's jail and taps, so the sandbox sleeps meanwhile. Its own snapshot is only read.

use std::io;
use std::time::Instant;

use smolder_proto::control::CheckpointResponse;
use smolder_proto::{Answer, Bake, request};
use smolder_snapshot::Checkpoint;

use crate::error::{Doing, Error, Result, blocking, printable};
use crate::link::Link;
use crate::sandbox::Phase;
use crate::sandbox::owner::Sandbox;
use crate::stir::Cause;
use crate::vm::{Laps, Occasion, Snapshot, Unslept, Vm};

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
            self.network.plug(false).await?;
            let report = self.clean(&draft).await;
            self.network.plug(true).await.and(report).map(|report| (draft, report))
        };
        let cleaned = cleaned.await;
        if was_running {
            self.wake(Cause::Request).await?;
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
        if !draft.files.knows_free_pages().doing("read the snapshot")? {
            return Err(Error::Unsupported(
                "baking with this guest kernel, whose freed memory it cannot find".into(),
            ));
        }
        let finished = blocking(move || {
            let memory = draft.files.merge()?;
            memory.thin(|| false).and_then(|()| memory.drop_zeros())?;
            draft.files.conclude(&memory)?;
            io::Result::Ok(draft)
        });
        finished.await.doing("store the template")
    }

    /// Leaves the draft with the changes that cleaning made.
    async fn clean(&self, draft: &Checkpoint) -> Result<Answer> {
        let timeouts = &self.config.timeouts;
        let ((link, _inbox), mut snapshot) =
            (Link::new(timeouts.snapshot.0), Snapshot::new(draft.files.0.clone()));
        let mut vm = Vm::restore(&snapshot, &self.host, &link, &mut Laps::start()).await?;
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
