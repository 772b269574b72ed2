//! Finds out whether an installation can work, before anything is changed.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::StatVfsMountFlags;
use smolder_node::Error;

use crate::containerd_config::ContainerdConfig;
use crate::installation::Installation;
use crate::system::mount_flags;
use crate::{doctor, units};

/// Fails with a list of all that is wrong. The machine itself is checked only with `manage_services`, because files alone may
/// be meant for the image of another machine.
pub fn check(
    installation: &Installation,
    containerd: &ContainerdConfig,
    manage_services: bool,
) -> Result<()> {
    units::check_paths(installation, &containerd.layout)?;
    let mut problems = Vec::new();
    if manage_services {
        problems.extend(doctor::host_failures(&installation.config));
        if !Path::new("/run/systemd/system").exists() {
            problems.push(
                "systemd is not running: use --files-only, and start smolder-snapshotter yourself".into(),
            );
        }
    }
    let forbidden = StatVfsMountFlags::RDONLY | StatVfsMountFlags::NOEXEC;
    if [installation.program(""), installation.home()]
        .iter()
        .any(|dir| mount_flags(dir).intersects(forbidden))
    {
        let prefix = installation.prefix.display();
        problems
            .push(format!("{prefix} is mounted read-only or noexec: name another directory with --prefix"));
    }
    for path in containerd.layout.drop_in().into_iter().chain([units::DIRECTORY.into()]) {
        if mount_flags(&path).contains(StatVfsMountFlags::RDONLY) {
            problems.push(format!("{} is on a read-only filesystem", path.display()));
        }
    }
    problems.extend(containerd.check().err().map(|error| format!("{error:#}")));
    ensure!(
        problems.is_empty(),
        Error::FailedPrecondition(format!(
            "Smolder cannot work on this host, so nothing was changed. {}",
            problems.join(". ")
        ))
    );
    Ok(())
}
