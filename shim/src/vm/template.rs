//! Blank templates: `templates/SETUP-CARDS-SLOTS-STORES-CPUSxMEMORY`, each the snapshot of a guest that has just booted.
//!
//! They are a cache. SETUP stands for the kernel, the agent, Firecracker and this boot of the host,
//! so a change to any makes new ones. A sandbox links to its template's files, and is unharmed when
//! the template is removed. One lock covers building and removing; using a template takes none.
//! Where templates are not shared, each is built in its sandbox's folder and removed once it is linked.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use smolder_config::{Config, Paths, VmSize};
use smolder_proto::{ProbeMemory, Quiesce, request};
use smolder_store::disk;
use smolder_vm_snapshot::files::{DIFF, image_disk_name, writable_disk_name};
use smolder_vm_snapshot::memory::PageMap;
use smolder_vm_snapshot::{Manifest, SnapshotDir};

use super::api::{DeviceMap, KERNEL_ARGUMENTS};
use super::vmm::{INITRAMFS, KERNEL, Vmm};
use crate::agent::AgentClient;
use crate::error::{Context, Result, blocking};
use crate::host::{
    Host, TEMPORARY_SNAPSHOT, create_dir_under, create_private_dir, ignore_not_found, remove_tree,
};

/// No image is larger. A restored guest still believes in this size and reads only what its image
/// has, so the image takes the placeholder's place by name alone, with no resize to wait for.
const PLACEHOLDER_BYTES: u64 = disk::MAX_BYTES;
const PLACEHOLDER: &str = "placeholder";
const WRITABLE: &str = "writable";

/// Links the template for `shape` with these `devices` into the sandbox's folder, with the
/// image's `disk`. It is built first if there is none, or if that is damaged.
pub async fn obtain(
    config: &Config,
    vm_size: &VmSize,
    devices: DeviceMap,
    disk: &Path,
    host: &Host,
) -> Result<()> {
    let (templates, setup) = (config.root.join("templates"), setup(&config.paths)?);
    let DeviceMap { nics: cards, pod_slots: slots, writable_disks: stores } = devices;
    let template = if config.share_templates {
        templates.join(format!("{setup}-{cards}-{slots}-{stores}-{}x{}", vm_size.cpus, vm_size.memory_mib))
    } else {
        host.cleanup.dir.join("template")
    };
    let files = SnapshotDir(host.cleanup.dir.clone());
    let take = || {
        let _ = File::open(&template).and_then(|template| template.set_modified(SystemTime::now()));
        files.link_from(&SnapshotDir(template.clone())).and_then(|()| files.set_image_disk(0, disk)).map(drop)
    };
    if !config.share_templates {
        build(config, vm_size, devices, host, &template).await?;
        return take().context("use the guest that has booted").and(remove_tree(&template));
    }
    let take_if_sound = || take().and_then(|()| files.check_state()).is_ok() && files.is_verified();
    if take_if_sound() {
        return Ok(());
    }
    create_private_dir(&templates)?;
    let lock = File::open(&templates).context("open the templates")?;
    let _lock = blocking(move || lock.lock().map(|()| lock)).await.context("lock the templates")?;
    if take_if_sound() {
        return Ok(());
    }
    make_room(&templates, &setup, config.limits.templates.into())?;
    build(config, vm_size, devices, host, &template).await?;
    take().context(format_args!("use the template {}", template.display()))
}

fn setup(paths: &Paths) -> Result<String> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").context("read the host's boot ID")?;
    let mut hash =
        Sha256::new_with_prefix(boot).chain_update(KERNEL_ARGUMENTS).chain_update(env!("CARGO_PKG_VERSION"));
    for path in [&paths.firecracker, &paths.jailer, &paths.kernel, &paths.initramfs] {
        let file =
            fs::metadata(path).context(format_args!("find {} (run `smolder doctor`)", path.display()))?;
        hash.update(format!(" {} {} {}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    }
    Ok(hex::encode(&hash.finalize()[..8]))
}

/// Removes the templates of other setups, and the least recently used until one more fits.
fn make_room(templates: &Path, setup: &str, most: usize) -> Result<()> {
    let list = || -> io::Result<Vec<_>> {
        let describe = |entry: fs::DirEntry| {
            Ok((
                entry.file_name().to_string_lossy().starts_with(setup),
                entry.metadata()?.modified()?,
                entry.path(),
            ))
        };
        fs::read_dir(templates)?.map(|entry| describe(entry?)).collect()
    };
    let mut all = list().context("list the templates")?;
    all.sort_unstable_by(|a, b| b.cmp(a));
    let kept = all.iter().take_while(|(current, ..)| *current).count().min(most - 1);
    all[kept..].iter().try_for_each(|(.., path)| remove_tree(path))
}

/// Works within the sandbox's footprint, so that a crash leaves nothing of its own to clean up.
async fn build(
    config: &Config,
    vm_size: &VmSize,
    devices: DeviceMap,
    host: &Host,
    template: &Path,
) -> Result<()> {
    let (draft, boot) =
        (SnapshotDir(host.cleanup.dir.join(TEMPORARY_SNAPSHOT)), host.cleanup.dir.join("boot"));
    create_dir_under(&host.cleanup.dir, TEMPORARY_SNAPSHOT)?;
    let prepared = (config.paths.clone(), *vm_size, draft.clone(), boot.clone(), host.uid);
    let manifest = blocking(move || {
        let (paths, vm_size, draft, boot, uid) = prepared;
        let manifest = Manifest::new(
            &paths.firecracker,
            &vm_size,
            devices.nics,
            [devices.pod_slots, devices.writable_disks],
        )
        .context("begin the template")?;
        gather(&paths, &draft, &boot, uid).context("copy Firecracker and the guest's kernel")?;
        draft.create_outputs(uid, false).context("begin the template").map(|()| manifest)
    });
    let manifest = manifest.await?;
    let mut files = Vec::from([KERNEL, INITRAMFS].map(|name| (boot.join(name), name.to_owned())));
    files.extend((0..=devices.pod_slots).map(|drive| (boot.join(PLACEHOLDER), image_disk_name(drive))));
    files.extend((0..devices.writable_disks).map(|store| (boot.join(WRITABLE), writable_disk_name(store))));
    let mut vmm = Vmm::launch(host, host.cleanup.create_template_cgroup().await?, &draft.0, &files).await?;

    let timeouts = &config.timeouts;
    let (link, _inbox) = AgentClient::new(timeouts.guest.0);
    let snapshotted = async {
        let listener = vmm.listen()?;
        vmm.api.boot(vm_size, devices, timeouts.boot.0).await?;
        link.attach(vmm.accept(&listener, timeouts.boot.0).await?);
        let survey = link.call(request::Kind::ProbeMemory(ProbeMemory {})).await?.files;
        link.call(request::Kind::Quiesce(Quiesce::default())).await?;
        vmm.share(&draft)?;
        vmm.api.set_running(false, timeouts.guest.0).await?;
        // What a boot has not touched is zeros, so its changes are all of it.
        vmm.api.snapshot(true, timeouts.snapshot.0).await.map(|()| survey)
    };
    let survey = match snapshotted.await {
        Ok(survey) => survey,
        Err(error) => return Err(vmm.fail(error).await),
    };
    vmm.end().await;
    host.cleanup.remove_template_cgroup()?;
    let template = template.to_owned();
    let publish = move || {
        let map = PageMap::from_vmcoreinfo(&File::open(draft.path(DIFF))?, &survey);
        let map = map.inspect_err(|cause| tracing::warn!("snapshots will hold freed pages: {cause}"));
        draft.init_base(&manifest, map.unwrap_or_default())?;
        ignore_not_found(fs::remove_dir_all(&template))?;
        fs::rename(&draft.0, template).and_then(|()| fs::remove_dir_all(boot))
    };
    blocking(publish).await.context("store the template")
}

/// Copies are needed because a jail takes only hard links, and these may lie on another filesystem.
fn gather(paths: &Paths, draft: &SnapshotDir, boot: &Path, uid: u32) -> io::Result<()> {
    fs::create_dir(boot)?;
    File::create(boot.join(PLACEHOLDER))?.set_len(PLACEHOLDER_BYTES)?;
    fchown(disk::create(&boot.join(WRITABLE), PLACEHOLDER_BYTES)?, Some(uid), None)?;
    fs::copy(&paths.kernel, boot.join(KERNEL))?;
    fs::copy(&paths.initramfs, boot.join(INITRAMFS))?;
    for name in [PLACEHOLDER, KERNEL, INITRAMFS] {
        fs::set_permissions(boot.join(name), Permissions::from_mode(0o444))?;
    }
    draft.copy_programs(paths)
}
