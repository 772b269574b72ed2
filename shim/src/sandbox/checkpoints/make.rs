//! Makes a checkpoint. It is a draft in the sandbox's folder until all of it is durable.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use smolder_containerd::Client;
use smolder_proto::control::CheckpointResponse;
use smolder_store::layout::snapshot::BASELINE;
use smolder_vm_snapshot::{Checkpoint, Guest, Image, Origin, PodContainer, Record, archive, random_id};

use super::{ARCHIVE, Wish};
use crate::error::{Context, Error, Result, blocking, with_timeout};
use crate::host::{TEMPORARY_SNAPSHOT, create_private_dir, ignore_not_found};
use crate::sandbox::owner::{Machine, Sandbox};
use crate::sandbox::record::store_shares;
use crate::sandbox::{OWN, unix_millis};
use crate::vm::{Occasion, Unslept};

impl Sandbox {
    pub async fn checkpoint(&mut self, wish: Wish) -> Result<CheckpointResponse> {
        let manifest = self.snapshot.files.manifest().context("read the snapshot")?;
        if manifest.agent_protocol < smolder_proto::CHECKPOINTS_SINCE {
            return Err(Error::WrongState(
                "this guest was started by a release without checkpoints; stop the container and start it again",
            ));
        }
        if !self.subject()?.1.processes.first().is_running() {
            return Err(Error::WrongState("the container is not running"));
        }
        self.recount_users().await;
        let (text, is_baked) = match wish {
            Wish::Archive(folder) => {
                return self.archive(folder).await.map(|()| CheckpointResponse::default());
            }
            Wish::Keep(text) => (text, false),
            Wish::Bake(text) => (text, true),
        };
        let name = self.checkpoint_name(&if text.is_empty() { self.invent_name() } else { text.clone() })?;
        self.shelf().check_free(&name).map_err(Error::Store)?;

        let mut made = CheckpointResponse { name: name.to_string(), ..CheckpointResponse::default() };
        let mut draft = if is_baked { self.bake(&mut made).await? } else { self.draft(&mut made).await? };
        let named = self.name_the_image().await;
        let mut record =
            self.describe_guest(Origin { is_unnamed: text.is_empty(), is_baked, ..Origin::default() })?;
        // The sandbox does not go on from what has been baked.
        record.metadata.lineage =
            record.metadata.lineage.next(&if is_baked { random_id() } else { self.descent.branch.clone() });
        let (lineage, shelf) = (record.metadata.lineage.clone(), self.shelf());
        // Under this lock nobody lets go of the image before the checkpoint has its name.
        let lock = blocking(move || shelf.lock()).await;
        if let Err(error) = named.and(self.keep_image(&record.image).await) {
            made.warnings.push(format!("its image is not safe from containerd's collector: {error}"));
        }
        let shelf = self.shelf();
        let keep = move || {
            let kept = lock
                .and_then(|_lock| draft.write_record(&record).and_then(|()| shelf.commit(&mut draft, &name)));
            (draft, kept)
        };
        let (checkpoint, kept) = blocking(keep).await;
        // Also if it is refused, or the layers would pile up.
        if let (false, Machine::Awake(_)) = (is_baked, &self.machine) {
            self.snapshot.rebase_on(checkpoint);
        }
        kept.map_err(|error| {
            Error::Store(io::Error::new(error.kind(), format!("cannot keep the checkpoint: {error}")))
        })?;
        if !is_baked {
            self.descent.lineage = lineage;
            self.describe(|description| description.checkpoint.clone_from(&made.name));
        }
        Ok(made)
    }

    fn invent_name(&self) -> String {
        let known_as =
            self.published.borrow().description.name.rsplit('/').next().unwrap_or_default().to_owned();
        let (stem, length) = if known_as.is_empty() { (&self.name.id, 12) } else { (&known_as, 60) };
        format!("{stem:.length$}-{:.8}", random_id())
    }

    /// Copies the guest as it is now.
    pub(super) async fn draft(&mut self, made: &mut CheckpointResponse) -> Result<Checkpoint> {
        let folder = self.host.cleanup.dir.clone();
        // What is merged in the background may be a draft that was refused.
        self.snapshot.quiesce().await;
        let place = folder.join(TEMPORARY_SNAPSHOT);
        let draft =
            blocking(move || Checkpoint::create_temporary(place)).await.context("begin the checkpoint")?;
        let disks = self.copy_disks(draft.files.clone());
        if let Machine::Awake(_) = self.machine {
            made.stop_micros = self.add_layer(disks).await?.as_micros().try_into().unwrap_or(u64::MAX);
        } else {
            self.snapshot.lend().await?;
            disks.await?;
            // A pod does not save that when it falls asleep.
            let stored = store_shares(self.attachments.shares.as_mut().filter(|_| self.is_pod), &folder);
            with_timeout(self.config.timeouts.snapshot.0, "saving the state of the bind mounts", stored)
                .await?;
        }
        let (files, stores, survey) = (self.snapshot.files.clone(), self.stores(), self.storage.survey());
        let copied = blocking(move || {
            (0..stores).try_for_each(|store| File::open(draft.files.writable_disk(store))?.sync_all())?;
            ignore_not_found(std::fs::hard_link(survey, draft.files.path(BASELINE)))?;
            draft.files.link_layers_from(&files).map(|()| draft)
        });
        copied.await.context("store the checkpoint")
    }

    /// Returns for how long the container was stopped. `disks` runs while its VM is.
    async fn add_layer(&mut self, disks: impl Future<Output = Result<()>>) -> Result<Duration> {
        let Machine::Awake(vm) = &mut self.machine else { unreachable!("the caller has seen it awake") };
        let (holds, timeouts) = (vm.firecracker.misses_received_frames(), &self.config.timeouts);
        let added = async {
            if holds {
                self.network.hold_traffic(&self.host).await.map_err(Unslept::Running)?;
            }
            let stored = store_shares(self.attachments.shares.as_mut(), &self.host.cleanup.dir);
            let stored = with_timeout(timeouts.snapshot.0, "saving the state of the bind mounts", stored);
            let stored = async { disks.await.and(stored.await) };
            vm.checkpoint(
                Occasion { snapshot: &mut self.snapshot, host: &self.host, link: &self.link, timeouts },
                stored,
            )
            .await
        };
        let added = added.await;
        if holds {
            self.let_in_after_a_snapshot().await;
        }
        match added {
            Ok(stop) => Ok(stop),
            Err(Unslept::Running(error)) => {
                Err(Error::Guest(format!("no checkpoint was made, and the task is still running: {error}")))
            }
            Err(Unslept::Lost(error)) => self.fail("make a checkpoint", error).await,
        }
    }

    fn describe_guest(&self, origin: Origin) -> Result<Record> {
        let (_, subject) = self.subject()?;
        let member = self.is_pod.then(|| PodContainer {
            number: subject.link.container(),
            init_process_id: subject.processes.first().spec.id,
            init_guest_pid: subject.processes.first().guest_pid(),
            shares: subject
                .shares
                .iter()
                .map(|(number, share)| (share.destination.clone(), *number))
                .collect(),
        });
        let guest = Guest {
            task: self.descent.task.clone(),
            running: subject.processes.running().map(|process| process.spec.id).collect(),
            users: subject.further_users.iter().copied().collect(),
            init_guest_pid: self.containers[OWN].processes.first().guest_pid(),
            upper_bytes: self.vm_size.upper.size.0,
            upper_inodes: self.vm_size.upper.inodes,
            upper_is_on_disk: self.vm_size.upper.is_on_disk,
            pod_container: member,
        };
        let (sandbox, sandbox_name) =
            (self.name.id.clone(), self.published.borrow().description.name.clone());
        let origin = Origin { unix_millis: unix_millis(SystemTime::now()), sandbox, sandbox_name, ..origin };
        Ok(Record::new(origin, subject.image.clone(), guest, self.heritage()))
    }

    async fn archive(&mut self, folder: PathBuf) -> Result<()> {
        if self.is_pod {
            return Err(Error::Unsupported(
                "containerd's checkpoints of a pod; use `smolder checkpoint`".into(),
            ));
        }
        self.refuse_volumes()?;
        let draft = self.draft(&mut CheckpointResponse::default()).await?;
        // Only messages about the checkpoint need these names.
        let _ = self.name_the_image().await;
        let mut record = self.describe_guest(Origin::default())?;
        record.metadata.lineage = record.metadata.lineage.next(&random_id());
        create_private_dir(&folder)?;
        let awake = matches!(self.machine, Machine::Awake(_)).then(|| self.snapshot.files.clone());
        let written = blocking(move || {
            draft.write_record(&record).and_then(|()| draft.make_loadable())?;
            awake.map_or(Ok(()), |files| files.rebase(&draft.files))?;
            let file = File::create(folder.join(ARCHIVE))?;
            archive::write(draft, "", BufWriter::new(&file), |_, _| {}).and_then(|()| file.sync_all())
        });
        written.await.context("write the checkpoint")
    }

    fn containerd(&self) -> Result<Client> {
        Client::new(&self.config, &self.name.namespace).map_err(Error::invalid)
    }

    /// A shim is told only where an image is mounted.
    async fn name_the_image(&mut self) -> Result<()> {
        let (key, subject) = self.subject()?;
        if !subject.image.chain.is_empty() {
            return Ok(());
        }
        let (client, id) = (self.containerd()?, if key == OWN { &self.name.id } else { &key });
        let asked = async {
            let Some(container) = client.container(id).await? else { return Ok(None) };
            let target =
                if container.image.is_empty() { None } else { client.image_target(&container.image).await? };
            let chain = client.snapshot_parent(&container.snapshot_key).await?;
            smolder_containerd::Result::Ok(chain.map(|chain| (container.image, chain, target)))
        };
        let names = asked
            .await
            .map_err(Error::invalid)?
            .ok_or_else(|| Error::invalid("containerd does not know its snapshot"))?;
        let image = &mut self.container(&key).image;
        (image.reference, image.chain, image.target) = names;
        Ok(())
    }

    async fn keep_image(&self, image: &Image) -> Result<()> {
        if image.chain.is_empty() {
            return Ok(());
        }
        self.containerd()?.lease_image(&image.chain, image.target.as_deref()).await.map_err(Error::invalid)
    }
}
