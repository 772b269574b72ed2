//! Finds the containerd that Smolder is to serve. Each distribution has its programs, files and unit in other places.

use std::path::{Path, PathBuf};
use std::process::Command;

use smolder_config::installation::DEFAULT_CONTAINERD_ADDRESS;

use crate::system::unit_is;

const STANDALONE_MAIN_FILE: &str = "/etc/containerd/config.toml";
const DOCKER_MAIN_FILE: &str = "/run/docker/containerd/containerd.toml";
/// The main file of k3s and RKE2, as a path from their data directory.
const RANCHER_MAIN_FILE: &str = "agent/etc/containerd/config.toml";
/// The directory beside that file from which k3s and RKE2 import drop-ins.
pub const RANCHER_DROP_INS: &str = "config-v3.toml.d";

/// Who starts containerd and writes its main configuration file.
#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    /// containerd is a systemd unit of its own.
    Systemd,
    /// k3s or RKE2, which write the main file at each start.
    Rancher,
    /// dockerd, whose containerd imports nothing. Docker uses no snapshotter of Smolder's, so it needs only the shim.
    Docker,
}

pub struct Layout {
    pub manager: Manager,
    pub main_file: PathBuf,
    /// The systemd unit that runs containerd.
    pub unit: String,
    pub address: PathBuf,
    /// The directory that has `containerd` and `ctr`. It is empty if they are on the PATH.
    programs: PathBuf,
}

impl Layout {
    /// Returns the layout that has this main file.
    ///
    /// If no file is named and the host has several layouts, this returns the one that Smolder is installed for. Failing
    /// that, it returns the first that runs.
    pub fn find(main_file: Option<&Path>) -> Self {
        if let Some(main_file) = main_file {
            return Self::with_main_file(std::path::absolute(main_file).unwrap_or(main_file.into()));
        }
        let rancher =
            ["k3s", "rke2"].map(|name| Path::new("/var/lib/rancher").join(name).join(RANCHER_MAIN_FILE));
        let main_files =
            rancher.into_iter().chain([STANDALONE_MAIN_FILE, DOCKER_MAIN_FILE].map(PathBuf::from));
        let present = main_files.filter(|file| file.exists() || file == Path::new(STANDALONE_MAIN_FILE));
        let mut layouts: Vec<_> = present.map(Self::with_main_file).collect();
        let installed = layouts.iter().position(|layout| layout.drop_in().is_some_and(|path| path.exists()));
        let running = || layouts.iter().position(|layout| unit_is(&layout.unit, "is-active"));
        layouts.swap_remove(installed.or_else(running).unwrap_or(0))
    }

    fn with_main_file(main_file: PathBuf) -> Self {
        if let Some(data_dir) =
            main_file.ancestors().nth(4).filter(|_| main_file.ends_with(RANCHER_MAIN_FILE))
        {
            return Self::of_rancher(data_dir);
        }
        let (manager, unit, address) = if main_file.ends_with(&DOCKER_MAIN_FILE[1..]) {
            (Manager::Docker, "docker.service", main_file.with_extension("sock"))
        } else {
            (Manager::Systemd, "containerd.service", DEFAULT_CONTAINERD_ADDRESS.into())
        };
        Self { manager, main_file, unit: unit.into(), address, programs: PathBuf::new() }
    }

    fn of_rancher(data_dir: &Path) -> Self {
        let k3s_programs = data_dir.join("data/current/bin");
        let (programs, [server, agent]) = if k3s_programs.exists() {
            (k3s_programs, ["k3s.service", "k3s-agent.service"])
        } else {
            (data_dir.join("bin"), ["rke2-server.service", "rke2-agent.service"])
        };
        let is_agent = unit_is(agent, "is-active") || unit_is(agent, "is-enabled");
        Self {
            manager: Manager::Rancher,
            main_file: data_dir.join(RANCHER_MAIN_FILE),
            unit: if is_agent { agent } else { server }.into(),
            address: "/run/k3s/containerd/containerd.sock".into(),
            programs,
        }
    }

    /// Returns the path of Smolder's drop-in, unless this containerd needs none.
    pub fn drop_in(&self) -> Option<PathBuf> {
        let directory = match self.manager {
            Manager::Systemd => "conf.d",
            Manager::Rancher => RANCHER_DROP_INS,
            Manager::Docker => return None,
        };
        Some(self.main_file.with_file_name(directory).join("smolder.toml"))
    }

    /// Returns a command that runs `containerd` or `ctr`.
    pub fn command(&self, program: &str) -> Command {
        Command::new(self.programs.join(program))
    }
}
