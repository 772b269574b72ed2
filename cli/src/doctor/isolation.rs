//! Checks the host against the advice for tenants who distrust each other in Firecracker's `prod-host-setup.md`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use smolder_config::Config;

use super::finding::{Finding, ok, warn};

const WRITABLE_BY_OTHERS: u32 = 0o022;
/// In a directory with this bit, only a file's owner can rename or remove the file.
const STICKY: u32 = 0o1000;

/// `root` is the directory that has the host's `proc` and `sys`.
pub fn host(root: &Path) -> Finding {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let flaws =
        fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities")).into_iter().flatten().flatten();
    let mut open_flaws: Vec<_> = flaws
        .filter(|flaw| fs::read_to_string(flaw.path()).is_ok_and(|state| state.starts_with("Vulnerable")))
        .map(|flaw| flaw.file_name().to_string_lossy().into_owned())
        .collect();
    open_flaws.sort_unstable();
    let controllers = read("sys/fs/cgroup/cgroup.controllers");
    let has_controller = |wanted| controllers.split_whitespace().any(|name| name == wanted);
    let risks = [
        (
            read("sys/devices/system/cpu/smt/active").trim() == "1",
            "sandboxes can share a CPU core (SMT)".into(),
        ),
        (read("sys/kernel/mm/ksm/run").trim() == "1", "the kernel merges equal pages (KSM)".into()),
        (read("proc/swaps").lines().count() > 1, "a guest's memory can be written to swap".into()),
        (!open_flaws.is_empty(), format!("the CPU is vulnerable to {}", open_flaws.join(", "))),
        (
            !["cpu", "memory", "pids"].into_iter().all(has_controller),
            "cgroups cannot limit CPU time, memory and tasks".into(),
        ),
    ];
    let risks: Vec<String> =
        risks.into_iter().filter_map(|(applies, risk)| applies.then_some(risk)).collect();
    if risks.is_empty() {
        return ok("SMT, KSM and swap are off, and the CPU's known flaws are mitigated");
    }
    warn(
        risks.join("; "),
        "if sandboxes must keep secrets from each other, see \"Setting up the host\" in docs/security.md",
    )
}

/// The jailer trusts the paths that it is given, so whoever can change them can become root.
pub fn paths(config: &Config) -> Finding {
    let is_exposed = |path: &&Path| {
        fs::metadata(path).is_ok_and(|file| {
            file.uid() != 0 || (file.mode() & WRITABLE_BY_OTHERS != 0 && file.mode() & STICKY == 0)
        })
    };
    let trusted = [&config.root, &config.paths.firecracker, &config.paths.jailer];
    match trusted.into_iter().flat_map(|path| path.ancestors()).find(is_exposed) {
        Some(path) => warn(
            format!("another user than root can change {path:?}"),
            "give it to root, and run `chmod go-w` on it",
        ),
        None => ok("only root can change Firecracker and the jails"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Status;

    #[test]
    fn each_risk_is_named() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, text)).unwrap();
        };
        write("sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory pids\n");
        write("proc/swaps", "Filename Type Size Used Priority\n");
        write("sys/devices/system/cpu/vulnerabilities/mds", "Mitigation: Clear CPU buffers\n");
        assert!(host(root.path()).status == Status::Ok);
        for (path, text, risk) in [
            ("sys/devices/system/cpu/smt/active", "1\n", "SMT"),
            ("sys/kernel/mm/ksm/run", "1\n", "KSM"),
            ("proc/swaps", "Filename\n/swapfile\n", "swap"),
            ("sys/devices/system/cpu/vulnerabilities/mds", "Vulnerable: no microcode\n", "vulnerable to mds"),
            ("sys/fs/cgroup/cgroup.controllers", "cpuset memory pids\n", "cgroups"),
        ] {
            write(path, text);
            assert!(host(root.path()).detail.contains(risk), "{risk}");
        }
    }
}
