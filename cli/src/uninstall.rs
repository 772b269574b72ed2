//! `smolder uninstall`. It never deletes an image, a container, a checkpoint, a volume, a drive or the operator's
//! configuration.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_config::installation::{CONTAINERD_ADDRESS_LINK, PREFIX_LINK};
use smolder_config::{Config, MIB};
use smolder_node::Error;
use smolder_store::backing::{self, BackingFile};
use smolder_store::layout::{converted, snapshot, store};

use crate::containerd_config::ContainerdConfig;
use crate::installation::{Installation, PROGRAMS};
use crate::system::{self, HostChanges};
use crate::units::{self, Unit};

/// The free space that stays in a backing file, so that the operator can still work with its files.
const KEPT_FREE_BYTES: u64 = 64 * MIB;

pub fn run(containerd: &ContainerdConfig, manage_services: bool, changes: &mut HostChanges) -> Result<()> {
    smolder_node::require_root()?;
    let config = system::load_config_and_mount_root()?;
    let snapshots = entries(&config.root.join(snapshot::ALL));
    let in_use = snapshots.iter().filter(|path| path.join(snapshot::LOWER).exists()).count();
    if in_use > 0 {
        let message =
            format!("{in_use} containers or views still use the smolder snapshotter; remove them first");
        return Err(Error::FailedPrecondition(message).into());
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let failures = runtime.block_on(smolder_node::tidy_converted(&config, false))?;
    if !failures.is_empty() {
        return Err(Error::FailedPrecondition(failures.join("; ")).into());
    }
    let converted = entries(&config.root.join(converted::CONTAINERS)).len();
    if converted > 0 {
        let message =
            format!("{converted} containers of other snapshotters still use Smolder; remove them first");
        return Err(Error::FailedPrecondition(message).into());
    }

    // containerd comes first. While it lists Smolder's differ, even overlayfs needs an answer from that.
    if changes.remove(&units::IMPORT_RESTORER.path())? {
        let _ = fs::remove_dir(units::IMPORT_RESTORER.path().with_file_name(""));
        if manage_services {
            changes.systemctl(&["daemon-reload"])?;
        }
    }
    if containerd.unconfigure(changes)? && manage_services {
        changes.systemctl(&["try-restart", &containerd.layout.unit])?;
    }
    units::remove_diff_proxy(&config, manage_services, changes)?;
    for unit in
        [units::TIDY_TIMER, units::TIDY, units::SERVE, units::TEMPLATE, units::SHUTDOWN, units::SNAPSHOTTER]
    {
        remove_unit(unit, manage_services, changes)?;
    }
    if smolder_node::api_network::remove_firewall_rules()? {
        changes.record("removed the firewall rules of `smolder serve`".to_owned());
    }
    remove_programs(&Installation::current(config.clone()), containerd, changes)?;
    for cache in [
        store::TEMPLATES,
        store::TEMPLATE_BUILD,
        store::MODULES,
        store::RESERVE,
        store::PULLS,
        converted::ALL,
    ] {
        changes.remove(&config.root.join(cache))?;
    }
    remove_empty_directories(&config, !snapshots.is_empty(), changes);
    release_backing_file(&config, changes)?;
    let _ = fs::remove_dir(&config.state);
    let _ = fs::remove_dir(&config.root);
    Ok(())
}

/// Removes the backing file if it holds no data, and otherwise gives its free space back to the host.
fn release_backing_file(config: &Config, changes: &mut HostChanges) -> Result<()> {
    let Some(file) = BackingFile::open(&config.root, &config.state)? else { return Ok(()) };
    let root = config.root.display();
    if file.is_empty()? {
        file.remove(config).context("cannot remove the backing file")?;
        changes.record(format!("removed the backing file of {root}"));
    } else {
        file.shrink_to_free(KEPT_FREE_BYTES)?;
        changes.record(format!("kept the backing file that is mounted on {root}"));
    }
    Ok(())
}

fn remove_programs(
    installation: &Installation,
    containerd: &ContainerdConfig,
    changes: &mut HostChanges,
) -> Result<()> {
    if installation.unusual_shim().is_some() {
        containerd.remove_shim_link(changes)?;
    }
    for program in PROGRAMS {
        changes.remove(&installation.program(program))?;
    }
    changes.remove(&installation.home())?;
    for link in [PREFIX_LINK, CONTAINERD_ADDRESS_LINK] {
        changes.link(link.as_ref(), None)?;
    }
    Ok(())
}

fn remove_unit(unit: Unit, manage_services: bool, changes: &mut HostChanges) -> Result<()> {
    let path = unit.path();
    if manage_services && path.exists() {
        changes.systemctl(&["disable", "--now", unit.name])?;
    }
    if changes.remove(&path)? && manage_services {
        changes.systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// Removes Smolder's directories under `root` and `state`, and reports the data that stays. Only empty directories
/// are removed, because the operator may keep other things there.
fn remove_empty_directories(config: &Config, has_images: bool, changes: &mut HostChanges) {
    remove_empty_namespaces(&config.control_sockets());
    let _ = fs::remove_dir_all(config.restore_slots());
    let _ = fs::remove_dir_all(config.addresses());
    let _ = fs::remove_dir_all(backing::claims_dir(&config.state));
    let _ = fs::remove_file(smolder_node::lock_file_path(config));
    let stores = [
        ("checkpoints", config.checkpoints()),
        ("pod states", config.root.join(store::STATES)),
        ("records of memory in the bucket", config.root.join(store::OFFLOADED)),
        ("keys", config.keys()),
        ("volumes", config.volumes()),
        ("drives", config.root.join("drives")),
    ];
    for (kind, directory) in stores {
        remove_empty_namespaces(&directory);
        if directory.exists() {
            changes.record(format!("kept the {kind} in {}", directory.display()));
        }
    }
    if has_images {
        changes.record(format!(
            "kept the images in {}; a later install finds them again",
            config.root.display()
        ));
        return;
    }
    let _ = fs::remove_file(config.root.join(store::LOCK));
    for directory in store::DIRECTORIES {
        let _ = fs::remove_dir(config.root.join(directory));
    }
}

/// Removes the empty subdirectories of `directory`, and then `directory` itself if that leaves it empty.
fn remove_empty_namespaces(directory: &Path) {
    for namespace in entries(directory) {
        let _ = fs::remove_dir(namespace);
    }
    let _ = fs::remove_dir(directory);
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
