//! Carries a container's uppers to whoever compares them, and back the pieces that undo what it has changed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use smolder_config::container_path;
use smolder_proto::control::{Changes, ReadChangesRequest, Tree};
use smolder_proto::{Empty, Inspect, ReadFiles, Selection, WriteFiles, fs_request, request};
use smolder_store::disk;
use smolder_store::layout::snapshot::LOWER;
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use crate::agent::AgentClient;
use crate::error::{Context, Error, Result, blocking, with_timeout};
use crate::network::Network;
use crate::sandbox::kill::Kill;
use crate::sandbox::owner::{Machine, Sandbox};
use crate::sandbox::upper::Room;
use crate::vm::{Snapshot, Timings, Vm};

struct Reading {
    /// With their numbers.
    trees: Vec<(u32, Tree, Selection)>,
    room: Room,
    kill: Kill,
    sink: mpsc::Sender<Result<Changes, Status>>,
}

impl Reading {
    async fn pass_on(mut self, link: AgentClient) -> Result<()> {
        let gone = |_| Error::invalid("its reader has left");
        let passed = async {
            let mount_points = link.errand(fs_request::Kind::MountPoints(Empty {})).await?.paths;
            for (tree, told, selection) in self.trees {
                let told = Some(Tree { mount_points: mount_points.clone(), ..told });
                self.sink.send(Ok(Changes { tree: told, pieces: Vec::new() })).await.map_err(gone)?;
                for selection in std::iter::once(Some(selection)).chain(std::iter::repeat(None)) {
                    let pieces =
                        link.errand(fs_request::Kind::Read(ReadFiles { tree, selection })).await?.pieces;
                    self.room.take(&pieces)?;
                    let is_last = pieces.is_empty();
                    self.sink.send(Ok(Changes { tree: None, pieces })).await.map_err(gone)?;
                    if is_last {
                        break;
                    }
                }
            }
            Ok(())
        };
        self.kill.cuts_short(with_timeout(link.timeout(), "reading the container's files", passed)).await
    }
}

impl Sandbox {
    /// In the order of their numbers.
    fn trees(&self) -> Result<Vec<Tree>> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let lower = self.subject()?.1.folder().ancestors().nth(2).expect("it is in a snapshot").join(LOWER);
        let staged = self.storage.arrangement.staged.iter().map(|staged| Tree {
            path: text(&staged.path),
            base: text(&staged.source),
            survey: text(&self.storage.survey()),
            ..Tree::default()
        });
        Ok([Tree { path: "/".into(), base: text(&lower), ..Tree::default() }]
            .into_iter()
            .chain(staged)
            .collect())
    }

    pub(super) async fn read_changes(
        &mut self,
        request: ReadChangesRequest,
        sink: mpsc::Sender<Result<Changes, Status>>,
    ) -> Result<()> {
        let Selection { paths, largest_file } = request.selection.unwrap_or_default();
        let paths = paths.iter().map(|path| container_path(OsStr::from_bytes(path)));
        let paths: Vec<PathBuf> = paths.collect::<Result<_, _>>().map_err(Error::Invalid)?;
        let select = |(number, tree): (u32, Tree)| {
            let paths = smolder_changes::narrow(&paths, tree.path.as_ref());
            let paths: Vec<_> = paths.iter().map(|path| path.as_os_str().as_bytes().into()).collect();
            (!paths.is_empty()).then_some((number, tree, Selection { paths, largest_file }))
        };
        let trees = (0..).zip(self.trees()?).skip(request.only_staged.into()).filter_map(select).collect();
        let subject = self.subject()?.1;
        // A file with several names comes once for each.
        let reading = Reading {
            trees,
            room: Room(subject.upper.room().saturating_mul(4)),
            kill: self.kill.clone(),
            sink,
        };
        let link = subject.link.with_timeout(self.config.timeouts.snapshot.0);
        match self.machine {
            _ if !request.checkpoint.is_empty() => self.read_checkpoint(&request.checkpoint, reading).await,
            Machine::Awake(_) if request.still => {
                let read = async {
                    self.stand_still().await?;
                    reading.pass_on(link).await
                };
                read.await.and(self.go_on())
            }
            Machine::Awake(_) => reading.pass_on(link).await,
            _ => self.peek(reading.pass_on(link)).await,
        }
    }

    /// Its guest is restored beside the sandbox's own, frozen and with no network.
    async fn read_checkpoint(&self, name: &str, reading: Reading) -> Result<()> {
        let source = self.open_checkpoint(name).await?;
        let (record, manifest) = (&source.record, &source.manifest);
        if record.image.disk != self.subject()?.1.image.disk
            || record.metadata.storage.staged != self.storage.fittings.staged
        {
            return Err(source.misfit("it is of another image, or has other staged directories"));
        }
        let (container, cards) =
            (record.guest.pod_container.as_ref().map_or(0, |member| member.number), manifest.nics);
        let (stores, is_on_disk, host) =
            (manifest.writable_disks, record.guest.upper_is_on_disk, self.host.for_inspection().await?);
        let read = async {
            let snapshot = Snapshot::new(host.cleanup.dir.clone());
            let files = snapshot.files.clone();
            let linked = blocking(move || {
                let theirs = &source.checkpoint.files;
                files.link_from(theirs)?;
                // Its volumes stay frozen and are not read.
                (0..stores).try_for_each(|store| match store {
                    0 if is_on_disk => {
                        disk::copy(&theirs.writable_disk(0), &files.writable_disk(0)).map(drop)
                    }
                    _ => disk::create(&files.writable_disk(store), disk::MAX_BYTES).map(drop),
                })
            });
            linked.await.context("link to the checkpoint")?;
            Network::create_dummy_taps(&host, cards).await?;
            let (link, _inbox) = AgentClient::new(self.config.timeouts.guest.0);
            let vm = Vm::restore(&snapshot, &host, &link, &mut Timings::start()).await?;
            let read = reading
                .pass_on(link.for_container(container).with_timeout(self.config.timeouts.snapshot.0))
                .await;
            vm.end().await;
            read
        };
        let read = read.await;
        read.and(host.close().await)
    }

    pub(super) async fn write_changes(&mut self, changes: Streaming<Changes>) -> Result<()> {
        let written = async {
            self.stand_still().await?;
            let written = self.kill.cuts_short(self.pass_in(changes)).await;
            // A directory that a gate is in may have been made anew.
            written.and(self.furnish().await)
        };
        written.await.and(self.go_on())
    }

    async fn pass_in(&self, mut changes: Streaming<Changes>) -> Result<()> {
        let (trees, link) =
            (self.trees()?, self.subject()?.1.link.with_timeout(self.config.timeouts.snapshot.0));
        let (mut open, mut from_start) = (None, false);
        loop {
            let next = async { changes.message().await.map_err(|status| Error::invalid(status.message())) };
            match (with_timeout(self.link.timeout(), "the next of the changes", next).await?, open) {
                (None, None) => return Ok(()),
                (Some(Changes { tree: Some(tree), .. }), None) => {
                    let used = link.call(request::Kind::Inspect(Inspect::default())).await?.upper_bytes;
                    let free = self.vm_size.upper.size.0.saturating_sub(used);
                    if tree.bytes > free {
                        let [needed, free] = [tree.bytes, free].map(smolder_config::Size);
                        return Err(Error::Invalid(format!(
                            "that takes {needed} of its upper, where {free} are free; see `smolder resize`"
                        )));
                    }
                    let number = (0..)
                        .zip(&trees)
                        .find(|(_, known)| known.path == tree.path)
                        .map(|(number, _)| number);
                    (open, from_start) =
                        (Some(number.ok_or_else(|| Error::invalid("it has no such tree"))?), true);
                }
                (Some(Changes { tree: None, pieces }), Some(tree)) => {
                    open = open.filter(|_| !pieces.is_empty());
                    link.errand(fs_request::Kind::Write(WriteFiles {
                        tree,
                        from_start: std::mem::take(&mut from_start),
                        pieces,
                    }))
                    .await?;
                }
                _ => return Err(Error::invalid("the changes broke off, and some of them have been made")),
            }
        }
    }
}
