//! `smolder install`. It checks the host and gathers everything before it changes anything, and is safe to repeat.

mod debian;
mod firecracker;
mod initramfs;
mod kernel;
mod modules_disk;
mod openpgp;
mod payload;
mod preflight;
mod services;

use std::path::Path;

use anyhow::Result;
use smolder_config::installation::{
    CONTAINERD_ADDRESS_LINK, DEFAULT_CONTAINERD_ADDRESS, DEFAULT_PREFIX, PREFIX_LINK,
};

pub use self::firecracker::{MIN_SUPPORTED_VERSION, PINNED_VERSION};
pub use self::initramfs::shared_libraries;
use self::payload::Payload;
pub use self::payload::{Sources, write_bundle};
use self::services::Replaced;
use crate::containerd_config::ContainerdConfig;
use crate::installation::{Installation, SHIM, SNAPSHOTTER};
use crate::system::{self, HostChanges};
use crate::units;

pub fn run(
    sources: &Sources,
    prefix: Option<&Path>,
    containerd: &ContainerdConfig,
    manage_services: bool,
    changes: &mut HostChanges,
) -> Result<()> {
    smolder_node::require_root()?;
    let mut installation = Installation::current(system::load_config()?);
    installation.has_diff_proxy |= manage_services;
    if let Some(prefix) = prefix {
        installation.prefix = std::path::absolute(prefix)?.components().collect();
    }
    preflight::check(&installation, containerd, manage_services)?;
    let payload = Payload::gather(sources)?;

    let written = payload.write(&installation.program(""), &installation.home(), changes)?;
    let has_new_links = write_links(&installation, containerd, changes)?;
    let layout = &containerd.layout;
    if manage_services && units::DIFF_SOCKET.is_outdated(&installation, layout) {
        units::remove_diff_proxy(&installation.config, true, changes)?;
    }
    let mut has_new_units = false;
    for unit in [
        units::SNAPSHOTTER,
        units::SHUTDOWN,
        units::TEMPLATE,
        units::TIDY,
        units::TIDY_TIMER,
        units::SERVE,
        units::DIFF_SOCKET,
        units::DIFF_PROXY,
    ] {
        has_new_units |= unit.write(&installation, layout, changes)?;
    }
    // The proxy's socket must exist before containerd's configuration names it.
    if manage_services {
        services::enable(has_new_units, changes)?;
    }
    let replaced = Replaced {
        snapshotter: has_new_units || has_new_links || written.contains(&installation.program(SNAPSHOTTER)),
        server: has_new_units || has_new_links || written.contains(&installation.program("smolder")),
        containerd_config: containerd.configure(&installation, changes)?,
        containerd_unit: containerd.has_import()?
            && units::IMPORT_RESTORER.write(&installation, layout, changes)?,
    };
    if manage_services {
        services::restart(&replaced, layout, changes)?;
        if has_new_units || !written.is_empty() {
            services::build_template(changes);
        }
    }
    Ok(())
}

/// Configures containerd again if its main file has lost Smolder's import.
pub fn restore_import(containerd: &ContainerdConfig, changes: &mut HostChanges) -> Result<()> {
    if !containerd.has_import()? {
        containerd.configure(&Installation::current(system::load_config()?), changes)?;
    }
    Ok(())
}

/// Records an unusual prefix or socket for Smolder's programs, and lets containerd find a shim that is not on its PATH.
/// Returns whether the record has changed.
fn write_links(
    installation: &Installation,
    containerd: &ContainerdConfig,
    changes: &mut HostChanges,
) -> Result<bool> {
    if installation.prefix != smolder_config::installation::prefix() {
        containerd.remove_shim_link(changes)?;
    }
    if let Some(shim) = installation.unusual_shim()
        && let Some(link) = containerd.opt_bin_dir()?.map(|dir| dir.join(SHIM)).filter(|link| *link != shim)
        && let Err(error) = changes.link(&link, Some(&shim))
    {
        // Kubernetes does not need the link, and on some of its nodes that directory is read-only.
        eprintln!("smolder: warning: {error:#}; outside Kubernetes, use --runtime {}", shim.display());
    }
    let mut has_changed = false;
    for (link, target, usual) in [
        (PREFIX_LINK, &installation.prefix, DEFAULT_PREFIX),
        (CONTAINERD_ADDRESS_LINK, &containerd.layout.address, DEFAULT_CONTAINERD_ADDRESS),
    ] {
        has_changed |= changes
            .link(link.as_ref(), Some(target.as_path()).filter(|&target| target != Path::new(usual)))?;
    }
    Ok(has_changed)
}
