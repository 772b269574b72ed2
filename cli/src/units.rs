//! Smolder's systemd units. The files in `deploy/` are those of a usual host, and this fits them to another.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use smolder_config::Config;
use smolder_config::installation::DEFAULT_PREFIX;
use smolder_config::names::SHUTDOWN_UNIT;
use smolder_node::Error;

use crate::containerd_layout::Layout;
use crate::installation::Installation;
use crate::system::{HostChanges, unit_is};

pub const DIRECTORY: &str = "/etc/systemd/system";

/// A file under [`DIRECTORY`].
#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    text: &'static str,
}

pub const SNAPSHOTTER: Unit = Unit {
    name: "smolder-snapshotter.service",
    text: include_str!("../../deploy/smolder-snapshotter.service"),
};
pub const SHUTDOWN: Unit =
    Unit { name: SHUTDOWN_UNIT, text: include_str!("../../deploy/smolder-sandboxes.service") };
pub const TEMPLATE: Unit =
    Unit { name: "smolder-template.service", text: include_str!("../../deploy/smolder-template.service") };
pub const TIDY: Unit =
    Unit { name: "smolder-tidy.service", text: include_str!("../../deploy/smolder-tidy.service") };
pub const TIDY_TIMER: Unit =
    Unit { name: "smolder-tidy.timer", text: include_str!("../../deploy/smolder-tidy.timer") };
pub const SERVE: Unit =
    Unit { name: "smolder-serve.service", text: include_str!("../../deploy/smolder-serve.service") };
pub const DIFF_SOCKET: Unit =
    Unit { name: "smolder-diff.socket", text: include_str!("../../deploy/smolder-diff.socket") };
pub const DIFF_PROXY: Unit =
    Unit { name: "smolder-diff.service", text: include_str!("../../deploy/smolder-diff.service") };
/// An addition to containerd's own unit.
pub const IMPORT_RESTORER: Unit = Unit {
    name: "containerd.service.d/smolder.conf",
    text: include_str!("../../deploy/containerd-import.conf"),
};

/// Returns whether systemd is set to hold the socket of the differ's proxy.
pub fn has_diff_proxy() -> bool {
    Path::new(DIRECTORY).join("sockets.target.wants").join(DIFF_SOCKET.name).exists()
}

/// Fails if one of the installation's paths has a character that means something in a unit.
pub fn check_paths(installation: &Installation, layout: &Layout) -> Result<()> {
    let Installation { config, prefix, .. } = installation;
    for (path, is_quoted) in
        [(prefix, false), (&config.root, true), (&config.state, true), (&layout.main_file, true)]
    {
        let is_special = |c: char| c.is_control() || "\"'\\%$".contains(c) || (c == ' ' && !is_quoted);
        ensure!(
            path.to_str().is_some_and(|path| !path.contains(is_special)),
            Error::InvalidArgument(format!("{path:?} has a character that cannot go into a systemd unit"))
        );
    }
    Ok(())
}

impl Unit {
    pub fn path(self) -> PathBuf {
        Path::new(DIRECTORY).join(self.name)
    }

    /// Writes the unit for this installation, and returns whether it has changed.
    pub fn write(
        self,
        installation: &Installation,
        layout: &Layout,
        changes: &mut HostChanges,
    ) -> Result<bool> {
        changes.write(&self.path(), self.render(installation, layout).as_bytes(), 0o644)
    }

    /// Returns whether the host has this unit with another text.
    pub fn is_outdated(self, installation: &Installation, layout: &Layout) -> bool {
        fs::read_to_string(self.path()).is_ok_and(|text| text != self.render(installation, layout))
    }

    fn render(self, installation: &Installation, layout: &Layout) -> String {
        let Installation { config, prefix, .. } = installation;
        let usual = Config::default();
        let replacements = [
            (Path::new(DEFAULT_PREFIX), prefix.as_path()),
            (&usual.root, &config.root),
            (&usual.state, &config.state),
            (Path::new("/etc/containerd/config.toml"), &layout.main_file),
            (Path::new("containerd.service"), Path::new(&layout.unit)),
        ];
        replace_all(
            self.text,
            &replacements.map(|(old, new)| (old.display().to_string(), new.display().to_string())),
        )
    }

    pub fn is_enabled_and_active(self) -> bool {
        unit_is(self.name, "is-enabled") && unit_is(self.name, "is-active")
    }
}

/// Makes each replacement in `text`, but never in what another replacement has put there.
fn replace_all(text: &str, replacements: &[(String, String)]) -> String {
    let Some(((old, new), others)) = replacements.split_first() else { return text.into() };
    text.split(old).map(|part| replace_all(part, others)).collect::<Vec<_>>().join(new)
}

/// Stops and removes the differ's proxy. systemd refuses to stop its socket until the unit's file has gone.
pub fn remove_diff_proxy(config: &Config, manage_services: bool, changes: &mut HostChanges) -> Result<()> {
    let is_active = manage_services && unit_is(DIFF_SOCKET.name, "is-active");
    changes.remove(&Path::new(DIRECTORY).join("sockets.target.wants").join(DIFF_SOCKET.name))?;
    changes.remove(&DIFF_SOCKET.path())?;
    if is_active {
        changes.systemctl(&["daemon-reload"])?;
        changes.systemctl(&["stop", DIFF_SOCKET.name, DIFF_PROXY.name])?;
        changes.remove(&config.diff_proxy_socket())?;
    }
    changes.remove(&DIFF_PROXY.path()).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_gets_the_installations_paths_even_if_one_contains_a_usual_path() {
        let config = Config { root: "/data/run/smolder".into(), ..Config::default() };
        let installation = Installation { config, prefix: "/var/lib/smolder".into(), has_diff_proxy: true };
        let text =
            DIFF_PROXY.render(&installation, &Layout::find(Some("/etc/containerd/config.toml".as_ref())));
        let command =
            r#"=/var/lib/smolder/bin/smolder-snapshotter diff-proxy "/data/run/smolder" "/run/smolder/snap"#;
        assert!(text.contains(command), "{text}");
    }
}
