//! Reviews and applies the changes in a real overlay, with real git on both sides of it.

mod applying;
mod patches;
mod reviewing;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use smolder_changes::Baseline;
use smolder_config::Config;
use smolder_proto::{Selection, control};
use smolder_upper::Pieces;

use super::apply::apply_trees;
use super::diff::diff_trees;
use super::tree::Tree;
use super::*;
use crate::error::{Error, Result};
use crate::warning::Warning;

/// A script that makes a repository of the current directory.
const COMMIT_ALL: &str = "git init -q -b main; git add -A; git commit -qm first";
const NOTHING: [&str; 0] = [];

/// The host's directory `host`, staged at `/src`. The overlay `sandbox` is the container's view of it.
struct Staged {
    dir: tempfile::TempDir,
    config: Config,
}

impl Staged {
    /// Runs `script` in the host's directory, and then stages the directory.
    fn new(script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = Config { root: dir.path().into(), state: dir.path().into(), ..Config::default() };
        let staged = Self { dir, config };
        staged.run("", "mount -t tmpfs tmpfs $PWD; cd $PWD; mkdir host upper work sandbox");
        staged.on_host(script);
        // The overlay lies on a copy, because the kernel leaves it undefined when its lower directory changes.
        staged.run("", "cp -a host lower; chown --reference host upper");
        let options = "lowerdir=lower,upperdir=upper,workdir=work,index=off,metacopy=off,redirect_dir=off";
        staged.run("", &format!("mount -t overlay overlay -o {options} sandbox"));
        let mut baseline = Baseline::default();
        baseline.add("/src".as_ref(), &staged.path("host"), 10_000).unwrap();
        baseline.save(&staged.path("baseline")).unwrap();
        staged
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    #[track_caller]
    fn run(&self, directory: &str, script: &str) -> String {
        let mut command = Command::new("bash");
        command
            .args(["-euo", "pipefail", "-c", &format!("umask 022; {script}")])
            .current_dir(self.path(directory));
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
        for role in ["AUTHOR", "COMMITTER"] {
            command.env(format!("GIT_{role}_NAME"), "A").env(format!("GIT_{role}_EMAIL"), "a@example.org");
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    #[track_caller]
    fn on_host(&self, script: &str) -> String {
        self.run("host", script)
    }

    #[track_caller]
    fn inside(&self, script: &str) -> String {
        self.run("sandbox", script)
    }

    /// Reads the upper. A read without a limit has the data of all files, and their hard links.
    fn read(&self, paths: &[PathBuf], max_file_bytes: Option<u64>) -> [Tree; 1] {
        let text = |name| self.path(name).to_str().unwrap().to_owned();
        let header = control::Tree {
            path: "/src".into(),
            base: text("host"),
            survey: text("baseline"),
            ..Default::default()
        };
        let mut tree = Tree::new(&self.config, &header, paths).unwrap();
        let mut pieces = Pieces::open(&[self.path("upper")]).unwrap();
        if let Some(largest_file) = max_file_bytes {
            pieces = pieces.select(Selection { paths: vec![Vec::new()], largest_file });
        }
        pieces.for_each(|piece| tree.push(piece.unwrap()).unwrap());
        [tree]
    }

    fn diff(&self, options: DiffOptions) -> (Vec<DiffEntry>, DiffSummary) {
        let mut trees = self.read(options.scope.paths, Some(options.detail.max_file_bytes()));
        trees[0].take_git_files(&self.read(&[], None)).unwrap();
        let mut entries = Vec::new();
        let emit = |entry| {
            entries.push(entry);
            Ok::<_, Error>(())
        };
        let summary = diff_trees(&trees, None, options, emit).unwrap();
        (entries, summary)
    }

    /// Returns the paths that a diff lists, from the top of the staged directory.
    fn listed(&self, scope: Scope) -> Vec<String> {
        let (entries, _) = self.diff(DiffOptions { scope, ..DiffOptions::default() });
        entries.iter().map(|entry| relative(&entry.path)).collect()
    }

    fn try_apply(&self, options: ApplyOptions) -> Result<ApplyReport> {
        apply_trees(&self.config, &self.read(options.scope.paths, None), options)
    }

    #[track_caller]
    fn apply(&self, options: ApplyOptions) -> ApplyReport {
        let report = self.try_apply(options).unwrap();
        assert!(report.error.is_none(), "{report:?}");
        report
    }

    #[track_caller]
    fn apply_all(&self) -> ApplyReport {
        self.apply(ApplyOptions::default())
    }

    /// Describes every path of a directory: its type, mode, link target and content.
    fn contents(&self, directory: &str) -> String {
        self.run(directory, r"find . -printf '%p %y %m %l\n' | sort; find . -type f -exec cksum {} + | sort")
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.dir.path()).status();
    }
}

fn relative(path: &str) -> String {
    path.trim_start_matches("/src/").into()
}

fn applied(report: &ApplyReport) -> Vec<String> {
    report.applied.iter().map(|applied| relative(&applied.path.path)).collect()
}

/// Returns a script that makes random changes to files, directories and links with a few names.
fn random_changes(random: &mut fastrand::Rng, count: usize) -> String {
    let mut script = String::from("set +e; exec 2>/dev/null\n");
    for _ in 0..count {
        let mut any = || {
            Vec::from_iter((0..random.u8(1..3)).map(|_| random.choice(["a", "b", "c"]).unwrap())).join("/")
        };
        let path = any();
        let other = any();
        let line = |_| random.choice(["one\\n", "two\\n", "three\\r\\n", "\\n", "four"]).unwrap();
        let text: String = (0..20).map(line).collect();
        script += &match random.u8(..11) {
            0 | 1 => format!("rm -rf {path}; mkdir -p {path}; seq {} > {path}/a", random.u8(1..)),
            2 | 3 => format!("printf '{text}' > {path}"),
            4 => format!("sed -i '{}d; {}s/^/x/' {path}", random.u8(1..9), random.u8(1..20)),
            5 => format!("printf '\\0{text}' >> {path}"),
            6 => format!("rm -rf {path}"),
            7 | 8 => format!("mv -T {path} {other}"),
            9 => format!("rm -rf {path}; ln -s /nowhere/{other} {path}"),
            _ => format!("[ -f {path} ] && chmod +x {path}"),
        };
        script.push('\n');
    }
    script + "find . -mindepth 1 -type d -empty -delete; true"
}
