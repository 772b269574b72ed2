//! `smolder uninstall`. It never deletes an image, a container or a checkpoint, or the operator's configuration.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use smolder_config::{Config, Paths};
use smolder_store::layout::{snapshot, store};

use crate::containerd::Containerd;
use crate::system::{self, BIN, Changes, PROGRAMS, SNAPSHOTTER, UNIT};

pub fn run(containerd: &Containerd, manage_services: bool, changes: &mut Changes) -> Result<()> {
    system::require_root()?;
    let config = Config::load()?;
    let snapshots: Vec<_> =
        fs::read_dir(config.root.join(snapshot::ALL)).into_iter().flatten().flatten().collect();
    let in_use = snapshots.iter().filter(|entry| entry.path().join(snapshot::LOWER).exists()).count();
    ensure!(in_use == 0, "{in_use} containers or views still use the smolder snapshotter; remove them first");

    // containerd first: while it still lists the differ, overlayfs needs the snapshotter to answer.
    if containerd.unconfigure(changes)? && manage_services {
        changes.systemctl(&["try-restart", "containerd"])?;
    }
    if manage_services && Path::new(UNIT).exists() {
        changes.systemctl(&["disable", "--now", SNAPSHOTTER])?;
    }
    if changes.remove(UNIT.as_ref())? && manage_services {
        changes.systemctl(&["daemon-reload"])?;
    }
    for program in PROGRAMS {
        changes.remove(&Path::new(BIN).join(program))?;
    }
    changes.remove(Paths::HOME.as_ref())?;
    changes.remove(&config.root.join("templates"))?;

    // `root` and `state` may be folders that hold other things, so only empty ones go.
    let kept = [
        ("checkpoints", config.checkpoints()),
        ("volumes", config.volumes()),
        ("drives", config.root.join("drives")),
    ];
    for folder in kept.iter().map(|(_, folder)| folder).chain([&config.control_sockets()]) {
        for namespace in fs::read_dir(folder).into_iter().flatten().flatten() {
            let _ = fs::remove_dir(namespace.path());
        }
        let _ = fs::remove_dir(folder);
    }
    let _ = fs::remove_dir(&config.state);
    for (kind, folder) in kept.iter().filter(|(_, folder)| folder.exists()) {
        changes.note(format!("kept the {kind} in {}", folder.display()));
    }
    if snapshots.is_empty() {
        let _ = fs::remove_file(config.root.join(store::LOCK));
        for folder in store::DIRECTORIES.into_iter().chain([""]) {
            let _ = fs::remove_dir(config.root.join(folder));
        }
    } else {
        changes
            .note(format!("kept the images in {}; a later install finds them again", config.root.display()));
    }
    Ok(())
}
