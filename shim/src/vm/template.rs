//! Blank templates: `templates/SETUP-CPUSxMEMORY`, each the snapshot of a guest that has just booted.
//!
//! They are a cache. SETUP stands for the kernel, the agent, Firecracker and this boot of the host,
//! so a change to any makes new ones. A sandbox links to its template's files, and is unharmed when
//! the template is removed. One lock covers building and removing; using a template takes none.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use smolder_config::firecracker::Version;
use smolder_config::{Config, Paths, Shape};
use smolder_proto::{Freeze, request};

use super::api::KERNEL_ARGUMENTS;
use super::snapshot::{Draft, FIRECRACKER, JAILER, Manifest, Snapshot};
use super::vmm::{DISK, INITRAMFS, KERNEL, Vmm};
use crate::error::{Doing, Error, Result, blocking};
use crate::host::{Host, make_folder, remove_tree};
use crate::link::Link;

/// No image is larger. A restored guest still believes in this size and reads only what its image
/// has, so the image takes the placeholder's place by name alone, with no resize to wait for.
const PLACEHOLDER_BYTES: u64 = 1 << 40;

/// The template for `shape` with this many network `cards`, linked into the sandbox's folder, and built first if there is none.
pub async fn obtain(config: &Config, shape: &Shape, cards: usize, host: &Host) -> Result<Snapshot> {
    let (templates, setup) = (config.root.join("templates"), setup(&config.paths)?);
    let template = templates.join(format!("{setup}-{cards}-{}x{}", shape.cpus, shape.memory_mib));
    if let Some(snapshot) = take(&template, host)? {
        return Ok(snapshot);
    }
    make_folder(&templates)?;
    let lock = File::open(&templates).doing("open the templates")?;
    let _lock = blocking(move || lock.lock().map(|()| lock)).await.doing("lock the templates")?;
    if let Some(snapshot) = take(&template, host)? {
        return Ok(snapshot);
    }
    make_room(&templates, &setup, config.limits.templates.into())?;
    build(config, shape, cards, host, &template).await?;
    take(&template, host)?
        .ok_or_else(|| Error::Host("use the new template".into(), ErrorKind::NotFound.into()))
}

fn setup(paths: &Paths) -> Result<String> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").doing("read the host's boot ID")?;
    let mut hash =
        Sha256::new_with_prefix(boot).chain_update(KERNEL_ARGUMENTS).chain_update(env!("CARGO_PKG_VERSION"));
    for path in [&paths.firecracker, &paths.jailer, &paths.kernel, &paths.initramfs] {
        let file =
            fs::metadata(path).doing(format_args!("find {} (run `smolder doctor`)", path.display()))?;
        hash.update(format!(" {} {} {}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    }
    Ok(hex::encode(&hash.finalize()[..8]))
}

fn take(template: &Path, host: &Host) -> Result<Option<Snapshot>> {
    let folder = host.footprint.folder.join("snapshot-0");
    match Snapshot::link(template, folder.clone()) {
        Err(error) if error.kind() == ErrorKind::NotFound => remove_tree(&folder).map(|()| None),
        linked => {
            let _ = File::open(template).and_then(|template| template.set_modified(SystemTime::now()));
            linked.map(Some).doing(format_args!("use the template {}", template.display()))
        }
    }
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
    let mut all = list().doing("list the templates")?;
    all.sort_unstable_by(|a, b| b.cmp(a));
    let kept = all.iter().take_while(|(current, ..)| *current).count().min(most - 1);
    all[kept..].iter().try_for_each(|(.., path)| remove_tree(path))
}

/// Works in the sandbox's own folder and cgroup, so that a crash leaves nothing of its own to clean up.
async fn build(config: &Config, shape: &Shape, cards: usize, host: &Host, template: &Path) -> Result<()> {
    let (paths, folder) = (config.paths.clone(), host.footprint.folder.clone());
    let (target, copied_shape, uid) = (template.to_owned(), *shape, host.uid);
    let draft = blocking(move || {
        let snapshot = Snapshot { folder: target, manifest: manifest(&paths, &copied_shape)? };
        let draft = Draft::begin(folder.join("draft"), snapshot, uid)?;
        gather(&paths, &draft, &folder.join("boot")).doing("copy Firecracker and the guest's kernel")?;
        Ok::<_, Error>(draft)
    });
    let (draft, boot) = (draft.await?, host.footprint.folder.join("boot"));
    let paths = [KERNEL, INITRAMFS, DISK].map(|name| (boot.join(name), name));
    let mut vmm =
        Vmm::launch(host, draft.folder(), &paths.each_ref().map(|(path, name)| (&**path, *name))).await?;

    let timeouts = &config.timeouts;
    let (link, _inbox) = Link::new(timeouts.guest.0);
    let snapshotted = async {
        let listener = vmm.listen()?;
        vmm.api.boot(shape, cards, timeouts.boot.0).await?;
        link.attach(vmm.accept(&listener, timeouts.boot.0).await?);
        link.call(request::Kind::Freeze(Freeze::default())).await?;
        vmm.share(&draft)?;
        vmm.api.set_running(false, timeouts.guest.0).await?;
        // What a boot has not touched is zeros, so its changes are all of it.
        vmm.api.snapshot(true, timeouts.snapshot.0).await
    };
    if let Err(error) = snapshotted.await {
        return Err(vmm.fail(error).await);
    }
    vmm.end().await;
    blocking(move || draft.publish().and_then(|_| remove_tree(&boot))).await
}

fn manifest(paths: &Paths, shape: &Shape) -> Result<Manifest> {
    let firecracker = Version::of(&paths.firecracker).map_err(|error| Error::Vmm(error.to_string()))?;
    if firecracker.corrupts_diffs(shape.memory_mib) {
        let what = format!(
            "guests over 3 GiB on Firecracker {firecracker}, which corrupts their snapshots; upgrade it"
        );
        return Err(Error::Unsupported(what));
    }
    let read = |path| fs::read_to_string(path).doing(format_args!("read {path}"));
    let cpuinfo = read("/proc/cpuinfo")?;
    let cpu = cpuinfo
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(key, value)| (key.trim(), value.trim()));
    let cpu = cpu.filter(|(key, _)| matches!(*key, "vendor_id" | "cpu family" | "model")).take(3);
    Ok(Manifest {
        firecracker,
        agent_protocol: smolder_proto::VERSION,
        host_kernel: read("/proc/sys/kernel/osrelease")?.trim().into(),
        host_cpu: cpu.map(|(_, value)| value).collect::<Vec<_>>().join("/"),
        cpus: shape.cpus,
        memory_mib: shape.memory_mib,
        generation: 0,
    })
}

/// Copies are needed because a jail takes only hard links, and these may lie on another filesystem.
fn gather(paths: &Paths, draft: &Draft, boot: &Path) -> io::Result<()> {
    fs::create_dir(boot)?;
    File::create(boot.join(DISK))?.set_len(PLACEHOLDER_BYTES)?;
    fs::copy(&paths.kernel, boot.join(KERNEL))?;
    fs::copy(&paths.initramfs, boot.join(INITRAMFS))?;
    for name in [DISK, KERNEL, INITRAMFS] {
        fs::set_permissions(boot.join(name), Permissions::from_mode(0o444))?;
    }
    for (source, name) in [(&paths.firecracker, FIRECRACKER), (&paths.jailer, JAILER)] {
        fs::copy(source, draft.file(name))?;
        fs::set_permissions(draft.file(name), Permissions::from_mode(0o755))?;
        File::open(draft.file(name))?.sync_all()?;
    }
    Ok(())
}
