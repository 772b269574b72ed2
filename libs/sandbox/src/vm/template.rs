//! Templates: snapshots of guests that have just booted, from which sandboxes start.
//!
//! The templates are a cache in `templates/SETUP-NICS-SLOTS-DISKS-CPUSxMEMORY`. SETUP is a digest of the kernel, the
//! guest agent, Firecracker, the CPU template and this boot of the host, so a change to any of them leads to new templates. SETUP ends
//! with a digest of the host's kernel limits, which a template's guest has taken over. A sandbox links to its template's
//! files, and is therefore unharmed when the template is removed. One lock covers building and removing templates, and
//! using one takes no lock.
//!
//! Annotations choose a guest's size and disks, so any tenant can ask for new templates at will. Only the template of a guest with the
//! default size may therefore push out one that is in use. If there is no room for another template, or if templates are not shared,
//! the sandbox builds a private template in its own directory, and removes it once it has linked to it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use smolder_config::{Config, MIB, Paths, Settings, Timeouts, VmSize};
use smolder_firecracker::models::{
    Balloon, BootSource, Drive, MachineConfiguration, NetworkInterface, SnapshotType, VmState, Vsock,
};
use smolder_firecracker::{Api, ApiError, Jail};
use smolder_proto::request::Kind;
use smolder_proto::{EnableSpill, KernelLimits, MountModules, SetOfflineMemory};
use smolder_store::layout::store::TEMPLATES;
use smolder_store::{disk, ignore_not_found};
use smolder_vm_snapshot::files::{DIFF, MODULES, SPILL, image_disk_name, writable_disk_name};
use smolder_vm_snapshot::memory::PageMap;
use smolder_vm_snapshot::{MIN_SPILL_BYTES, Manifest, SnapshotDir, modules};

use super::cpu_template::CpuTemplate;
use super::devices::DeviceMap;
use super::kernel_limits;
use super::vmm::{Launch, Purpose, Vmm};
use crate::activity::Activity;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::host::{Host, TEMPORARY_SNAPSHOT, create_dir_under, create_private_dir, remove_tree};
use crate::network::tap_name;
use crate::task::blocking;

/// The guest kernel's command line.
///
/// - `panic` and `reboot` make a guest that cannot go on end its Firecracker process.
/// - `nowatchdog` and `rcu_cpu_stall_suppress` keep the kernel from taking a pause for a lockup, and save an idle
///   guest the timer that would look for one.
/// - `clocksource` chooses the one clock that KVM can advance by the length of a sleep. It cannot advance the TSC.
/// - `transparent_hugepage` keeps one touched byte from adding 2 MiB to the snapshot.
/// - `init_on_alloc` keeps a page's earlier contents out of a baked checkpoint.
/// - `init_on_free` would have the kernel trust free pages to be zeros, and snapshots do not keep free pages.
/// - `hugetlb_free_vmemmap` would move `struct page`s away from where the page map has found them.
/// - `i8042`, `pci`, `swiotlb` and `notests` skip probing and set-up that the guest has no use for.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=k nowatchdog \
    rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1 transparent_hugepage=madvise cgroup_no_v1=all \
    init_on_alloc=1 init_on_free=0 hugetlb_free_vmemmap=off audit=0 clocksource=kvm-clock \
    i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd pci=off swiotlb=noforce cryptomgr.notests";

/// The size of the empty disks that a template boots with. No image is larger. A restored guest still believes in
/// this size and reads only what its image has, so the real disk can replace the empty one with no resize.
const PLACEHOLDER_BYTES: u64 = disk::MAX_BYTES;
/// A template counts as in use for this long after a sandbox has started from it.
const MIN_IDLE_TIME: Duration = Duration::from_secs(600);
const READ_ONLY_PLACEHOLDER: &str = "placeholder";
const WRITABLE_PLACEHOLDER: &str = "writable";
/// The file whose lock makes the sandboxes that find no room for their templates boot one at a time.
const UNSHARED_BOOT_LOCK: &str = "boot";
const KERNEL: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";

/// What a template's guest boots with.
#[derive(Clone, Copy)]
struct Machine<'a> {
    size: &'a VmSize,
    devices: DeviceMap,
    limits: &'a KernelLimits,
    cpu_template: &'a CpuTemplate,
}

/// Links the template for this size and these devices into the sandbox's directory, with `image_disk` as its first
/// disk. The template is built first if it does not exist or is damaged. Returns the template's directory, or
/// `None` for an unshared template, which has already been removed.
pub async fn link(
    config: &Config,
    size: &VmSize,
    devices: DeviceMap,
    image_disk: &Path,
    host: &Host,
) -> Result<Option<SnapshotDir>> {
    let cpu_template = CpuTemplate::load(config)?;
    let setup = setup_digest(&config.paths, &cpu_template)?;
    let limits = kernel_limits::of_host();
    let machine = Machine { size, devices, limits: &limits, cpu_template: &cpu_template };
    let snapshot = SnapshotDir(host.cleanup.dir.clone());
    let link_unshared = async || {
        let template = host.cleanup.dir.join("template");
        build(config, machine, host, &template).await?;
        let linked = link_files(&template, &snapshot, image_disk).context("use the guest that has booted");
        linked.and(remove_tree(&template)).map(|()| None)
    };
    if !config.share_templates {
        return link_unshared().await;
    }

    let DeviceMap { nics, pod_slots, writable_disks, has_spill_file, .. } = devices;
    let limits_digest = hex::encode(&Sha256::digest(format!("{limits:?}"))[..4]);
    let spill = if has_spill_file { "s" } else { "" };
    let growth = size.memory_range.map(|range| format!("to{}", range.max_mib())).unwrap_or_default();
    let templates = config.root.join(TEMPLATES);
    let template = templates.join(format!(
        "{setup}{limits_digest}-{nics}-{pod_slots}-{writable_disks}{spill}-{}x{}{growth}",
        size.cpus,
        size.first_memory_mib()
    ));
    // On a filesystem that cannot keep memory marked as verified, each restore checks every page instead.
    let link_if_valid = || {
        link_files(&template, &snapshot, image_disk).and_then(|()| snapshot.check_state()).is_ok()
            && (snapshot.is_verified() || !snapshot.can_stay_verified())
    };
    if link_if_valid() {
        return Ok(Some(SnapshotDir(template)));
    }
    create_private_dir(&templates)?;
    let lock = File::open(&templates).context("open the templates")?;
    let lock = blocking(move || lock.lock().map(|()| lock)).await.context("lock the templates")?;
    // Another sandbox may have built the template while this one waited for the lock.
    if link_if_valid() {
        return Ok(Some(SnapshotDir(template)));
    }
    let default_size = config.vm_size(&Settings::default(), None, None).ok();
    let shape = |size: &VmSize| (size.cpus, size.first_memory_mib(), size.memory_range);
    let is_default =
        writable_disks == 0 && default_size.is_some_and(|default| shape(&default) == shape(size));
    let min_idle_time = if is_default { Duration::ZERO } else { MIN_IDLE_TIME };
    remove_tree(&template)?;
    if !make_room(&templates, &setup, config.limits.templates.into(), min_idle_time)? {
        drop(lock);
        let dir = config.restore_slots();
        let wait_for_others = move || -> io::Result<File> {
            fs::create_dir_all(&dir)?;
            let lock = File::create(dir.join(UNSHARED_BOOT_LOCK))?;
            lock.lock().map(|()| lock)
        };
        let _lock = blocking(wait_for_others).await.context("wait for other boots")?;
        return link_unshared().await;
    }
    build(config, machine, host, &template).await?;
    link_files(&template, &snapshot, image_disk)
        .context(format_args!("use the template {}", template.display()))?;
    Ok(Some(SnapshotDir(template)))
}

fn link_files(template: &Path, snapshot: &SnapshotDir, image_disk: &Path) -> io::Result<()> {
    // A template's modification time records its last use, for `make_room`.
    let _ = File::open(template).and_then(|template| template.set_modified(SystemTime::now()));
    snapshot.link_from(&SnapshotDir(template.into()))?;
    snapshot.set_image_disk(0, image_disk).map(drop)
}

fn setup_digest(paths: &Paths, cpu_template: &CpuTemplate) -> Result<String> {
    let boot_id = fs::read("/proc/sys/kernel/random/boot_id").context("read the host's boot ID")?;
    let mut hash = Sha256::new_with_prefix(boot_id)
        .chain_update(KERNEL_ARGUMENTS)
        .chain_update(format!("{cpu_template:?}"))
        .chain_update(env!("CARGO_PKG_VERSION"));
    for path in [&paths.firecracker, &paths.jailer, &paths.kernel, &paths.initramfs, &paths.modules] {
        let file =
            fs::metadata(path).context(format_args!("find {} (run `smolder doctor`)", path.display()))?;
        hash.update(format!(" {} {} {}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    }
    Ok(hex::encode(&hash.finalize()[..8]))
}

/// Removes the templates of other setups, and then the least recently used ones until one more fits under `limit`. A template that has
/// been used within `min_idle_time` stays. Returns whether one more fits.
fn make_room(templates: &Path, setup: &str, limit: usize, min_idle_time: Duration) -> Result<bool> {
    let describe = |entry: fs::DirEntry| {
        let is_current = entry.file_name().to_string_lossy().starts_with(setup);
        Ok((is_current, entry.metadata()?.modified()?, entry.path()))
    };
    let list = || -> io::Result<Vec<_>> { fs::read_dir(templates)?.map(|entry| describe(entry?)).collect() };
    let mut all = list().context("list the templates")?;
    all.sort_unstable_by(|a, b| b.cmp(a));
    let is_in_use = |used_at: &SystemTime| used_at.elapsed().is_ok_and(|idle_time| idle_time < min_idle_time);
    let current = all.iter().take_while(|(is_current, ..)| *is_current);
    let kept = current
        .enumerate()
        .take_while(|(index, (_, used_at, _))| index + 1 < limit || is_in_use(used_at))
        .count();
    all[kept..].iter().try_for_each(|(.., path)| remove_tree(path))?;
    Ok(kept < limit)
}

/// Boots a guest and stores its snapshot at `template`. The work is done in the sandbox's directory, so that
/// whatever a crash leaves is cleaned up with the sandbox.
async fn build(config: &Config, machine: Machine<'_>, host: &Host, template: &Path) -> Result<()> {
    let Machine { size, devices, .. } = machine;
    let temporary = SnapshotDir(host.cleanup.dir.join(TEMPORARY_SNAPSHOT));
    let boot_dir = host.cleanup.dir.join("boot");
    create_dir_under(&host.cleanup.dir, TEMPORARY_SNAPSHOT)?;
    let prepare = {
        let paths = config.paths.clone();
        let root = config.root.clone();
        let temporary = temporary.clone();
        let boot_dir = boot_dir.clone();
        let size = *size;
        let uid = host.uid;
        move || -> Result<Manifest> {
            let disks = [devices.pod_slots, devices.writable_disks];
            let mut manifest = Manifest::new(&paths.firecracker, &size, devices.nics, disks)
                .context("begin the template")?;
            manifest.has_modules = devices.has_modules;
            manifest.has_balloon = devices.has_balloon;
            if devices.has_modules {
                modules::link(&paths.modules, &root, &temporary.path(MODULES))
                    .context("copy the modules of the guest's kernel")?;
            }
            copy_boot_files(&paths, &temporary, &boot_dir, uid)
                .context("copy Firecracker and the guest's kernel")?;
            temporary.create_outputs(uid, false).context("begin the template")?;
            Ok(manifest)
        }
    };
    let mut manifest = blocking(prepare).await?;

    let mut files = Vec::from([KERNEL, INITRAMFS].map(|name| (boot_dir.join(name), name.to_owned())));
    for slot in 0..=devices.pod_slots {
        files.push((boot_dir.join(READ_ONLY_PLACEHOLDER), image_disk_name(slot)));
    }
    for index in 0..devices.writable_disks {
        files.push((boot_dir.join(WRITABLE_PLACEHOLDER), writable_disk_name(index)));
    }
    if devices.has_spill_file {
        files.push((boot_dir.join(SPILL), SPILL.into()));
    }
    if devices.has_modules {
        files.push((temporary.path(MODULES), MODULES.into()));
    }
    let launch = Launch {
        host,
        cgroup: host.cleanup.create_template_cgroup().await?,
        programs: &temporary,
        files: &files,
        purpose: Purpose::Boot,
        limiters: &[],
        has_balloon: false,
        api_timeout: config.timeouts.boot.0,
    };
    let mut vmm = Vmm::launch(launch, None).await?;
    let memory_info = match boot_and_snapshot(&mut vmm, machine, &temporary, &config.timeouts).await {
        Ok(memory_info) => memory_info,
        Err(error) => return Err(vmm.end_after(error).await),
    };
    vmm.end().await;
    host.cleanup.remove_template_cgroup()?;
    if config.cpu_template.is_some() {
        let cpuinfo = memory_info
            .get("/proc/cpuinfo")
            .ok_or_else(|| Error::Guest("the guest did not describe its CPU".into()))?;
        manifest.note_cpu_template(cpuinfo);
    }

    let template = template.to_owned();
    let offline_bytes = u64::from(size.max_memory_mib() - size.first_memory_mib()) * MIB;
    let publish = move || {
        let page_map =
            PageMap::from_vmcoreinfo(&File::open(temporary.path(DIFF))?, &memory_info, offline_bytes);
        let page_map =
            page_map.inspect_err(|cause| tracing::warn!("snapshots will hold freed pages: {cause}"));
        temporary.init_base(&manifest, page_map.unwrap_or_default())?;
        ignore_not_found(fs::remove_dir_all(&template))?;
        fs::rename(&temporary.0, template)?;
        fs::remove_dir_all(boot_dir)
    };
    blocking(publish).await.context("store the template")
}

/// Copies what a boot needs. A jail takes only hard links, and the originals may be on another filesystem.
fn copy_boot_files(paths: &Paths, snapshot: &SnapshotDir, boot_dir: &Path, uid: u32) -> io::Result<()> {
    fs::create_dir(boot_dir)?;
    File::create(boot_dir.join(READ_ONLY_PLACEHOLDER))?.set_len(PLACEHOLDER_BYTES)?;
    for name in [WRITABLE_PLACEHOLDER, SPILL] {
        fchown(disk::create(&boot_dir.join(name), PLACEHOLDER_BYTES)?, Some(uid), None)?;
    }
    fs::copy(&paths.kernel, boot_dir.join(KERNEL))?;
    fs::copy(&paths.initramfs, boot_dir.join(INITRAMFS))?;
    for name in [READ_ONLY_PLACEHOLDER, KERNEL, INITRAMFS] {
        fs::set_permissions(boot_dir.join(name), Permissions::from_mode(0o444))?;
    }
    snapshot.copy_programs(paths)
}

/// Returns the files in which the guest kernel describes its memory and its CPU.
async fn boot_and_snapshot(
    vmm: &mut Vmm,
    machine: Machine<'_>,
    snapshot: &SnapshotDir,
    timeouts: &Timeouts,
) -> Result<BTreeMap<String, String>> {
    let Machine { size, devices, limits, .. } = machine;
    let (agent, _events) = AgentClient::new(timeouts.guest.0, Activity::default());
    let listener = vmm.listen_for_agent()?;
    configure_and_start(vmm.api(), machine).await?;
    agent.attach(vmm.accept_agent(&listener, timeouts.boot.0).await?);
    let set_up = [
        devices.spill_disk().map(|disk| Kind::EnableSpill(EnableSpill { disk, bytes: MIN_SPILL_BYTES })),
        devices.modules_disk().map(|disk| Kind::MountModules(MountModules { disk })),
        Some(Kind::RaiseLimits(limits.clone())),
    ];
    for request in set_up.into_iter().flatten() {
        agent.with_timeout(timeouts.boot.0).execute(request).await?;
    }
    if let Some(range) = size.memory_range {
        let offline = SetOfflineMemory { blocks: range.offline_blocks(range.min_mib()) };
        agent.with_timeout(timeouts.boot.0).execute(Kind::SetOfflineMemory(offline)).await.map_err(
            |error| {
                Error::Invalid(format!(
                    "a guest of {} MiB cannot have this smolder.memory.max: {error}",
                    range.min_mib()
                ))
            },
        )?;
    }
    let memory_info = agent.probe_memory().await?;
    agent.quiesce(&[]).await?;
    vmm.link_outputs(snapshot)?;
    vmm.api().set_state(VmState::Paused).await?;
    // The pages that the boot has not touched are zeros, so a diff snapshot holds all of the memory.
    vmm.create_snapshot(SnapshotType::Diff, timeouts.snapshot.0).await?;
    Ok(memory_info)
}

async fn configure_and_start(api: &mut Api, machine: Machine<'_>) -> Result<(), ApiError> {
    let Machine { size, devices, cpu_template, .. } = machine;
    for name in (0..=devices.pod_slots).map(image_disk_name) {
        api.put_drive(Drive::read_only(&name)).await?;
    }
    for name in (0..devices.writable_disks).map(writable_disk_name) {
        api.put_drive(Drive::writable(&name)).await?;
    }
    if devices.has_spill_file {
        api.put_drive(Drive::writable(SPILL)).await?;
    }
    if devices.has_modules {
        api.put_drive(Drive::read_only(MODULES)).await?;
    }
    for name in (0..devices.nics).map(tap_name) {
        api.put_network_interface(NetworkInterface { iface_id: &name, host_dev_name: &name }).await?;
    }
    let configuration = MachineConfiguration {
        cpu_template: cpu_template.static_name(),
        vcpu_count: size.cpus,
        mem_size_mib: size.installed_mib(),
        track_dirty_pages: true,
    };
    api.put_machine_configuration(configuration).await?;
    if let CpuTemplate::Custom(template) = cpu_template {
        api.put_cpu_template(template).await?;
    }
    let kernel =
        BootSource { kernel_image_path: KERNEL, initrd_path: INITRAMFS, boot_args: KERNEL_ARGUMENTS };
    api.put_boot_source(kernel).await?;
    if devices.has_balloon {
        api.put_balloon(Balloon { amount_mib: 0, deflate_on_oom: true }).await?;
    }
    api.put_vsock(Vsock { guest_cid: 3, uds_path: Jail::VSOCK }).await?;
    api.start_instance().await
}
