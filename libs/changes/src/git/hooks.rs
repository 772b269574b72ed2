//! Finds the changes that could make git on the host run a command: hooks, configuration, and the files that tell git
//! where to look for those.
//!
//! Only the host's configuration says where hooks are. The sandbox's configuration cannot move them without being
//! found here itself.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{self, Setting};
use super::locate::git_dir;
use super::{MAX_GIT_FILE_BYTES, is_dot_git};
use crate::base::Base;
use crate::compare::Change;
use crate::item::Item;

const CONFIG_NAMES: [&str; 2] = ["config", "config.worktree"];
/// The other files of a git directory that lead to commands. `commondir` names another directory's hooks and
/// configuration, and a rebase's list of steps can have `exec` lines.
const COMMAND_NAMES: [&str; 3] = ["hooks", "commondir", "rebase-merge"];
/// The depth at which git stops following `include.path`.
const MAX_INCLUDE_DEPTH: usize = 10;

/// The places in one staged directory from which git takes commands.
pub(crate) struct Hooks<'a> {
    base: &'a Base,
    /// The directories that git would take for a repository, now or once the changes are applied.
    git_dirs: HashSet<&'a Path>,
    /// The files and directories that the host's configuration and hooks refer to.
    referenced: BTreeSet<PathBuf>,
}

fn is_one_of(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|known| name.eq_ignore_ascii_case(known))
}

impl<'a> Hooks<'a> {
    /// Examines each directory that leads to one of the changes.
    pub fn find(base: &'a Base, changes: &'a [Change]) -> io::Result<Self> {
        let mut hooks = Self { base, git_dirs: HashSet::new(), referenced: BTreeSet::new() };
        let mut seen = HashSet::new();
        for change in changes {
            for directory in change.path.ancestors().skip(1).take_while(|&directory| seen.insert(directory)) {
                if directory.file_name().is_some_and(is_dot_git)
                    || base.find(&directory.join("HEAD"))?.is_some()
                {
                    hooks.add_git_dir(directory);
                }
                hooks.add_working_tree(directory)?;
            }
            if change.after.is_some() && change.path.ends_with("HEAD") {
                hooks.add_git_dir(change.path.parent().expect("the path ends with a name"));
            }
        }
        Ok(hooks)
    }

    /// Whether git on the host might run a command of the sandbox's choice once this change is applied.
    pub fn is_affected_by(&self, change: &Change) -> io::Result<bool> {
        let Some(after) = &change.after else { return Ok(false) };
        let path = change.path.as_path();
        if after.is_dir() {
            return Ok(false);
        }
        if path.file_name().is_some_and(is_dot_git) || self.is_referenced(path, after) {
            return Ok(true);
        }
        for git_dir in path.ancestors().skip(1).filter(|ancestor| self.git_dirs.contains(ancestor)) {
            if self.affects_git_dir(git_dir, change, after)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A bare repository can have any name, so every directory with a `HEAD` counts, except among a repository's refs.
    fn add_git_dir(&mut self, directory: &'a Path) {
        let is_refs = |ancestor: &Path| ancestor.ends_with(".git/refs") || ancestor.ends_with(".git/logs");
        if !directory.ancestors().any(is_refs) {
            self.git_dirs.insert(directory);
        }
    }

    /// Adds what the host's repository refers to, if `top` is the top of a working tree.
    fn add_working_tree(&mut self, top: &Path) -> io::Result<()> {
        let Some(git_dir) = git_dir(self.base, top)? else { return Ok(()) };
        for name in CONFIG_NAMES {
            self.add_config(top, &git_dir.join(name), 0)?;
        }
        self.add_hooks_dir(&git_dir.join("hooks"))
    }

    fn add_config(&mut self, top: &Path, path: &Path, depth: usize) -> io::Result<()> {
        let Some(file) = self.add_links_to(path)?.filter(|_| depth <= MAX_INCLUDE_DEPTH) else {
            return Ok(());
        };
        if file != path || depth > 0 {
            self.referenced.insert(file.clone());
        }
        let text = self.base.read(&file, MAX_GIT_FILE_BYTES)?.unwrap_or_default();
        for setting in config::parse(&text).unwrap_or_default() {
            let value = Path::new(OsStr::from_bytes(&setting.value));
            match (&*setting.section, &*setting.key) {
                ("include" | "includeif", "path") => {
                    self.add_config(top, &path.with_file_name("").join(value), depth + 1)?;
                }
                ("core", "hookspath") if !setting.value.is_empty() => {
                    // The hooks that husky puts in `.husky/_` only call the scripts in `.husky`.
                    let directory = value.parent().filter(|_| value.ends_with(".husky/_")).unwrap_or(value);
                    self.add_hooks_dir(&top.join(directory))?;
                }
                ("alias", _) => {}
                _ if setting.is_harmless() => {}
                _ => self.add_scripts(top, &setting.value)?,
            }
        }
        Ok(())
    }

    /// Adds a directory of hooks, and the targets of the hooks that are symbolic links.
    fn add_hooks_dir(&mut self, path: &Path) -> io::Result<()> {
        let Some(directory) = self.add_links_to(path)? else { return Ok(()) };
        if let Some(found) = self.base.find(&directory)?.filter(|found| found.status.is_dir()) {
            for name in found.names()? {
                let hook = directory.join(OsStr::from_bytes(&name));
                let target = self.add_links_to(&hook)?;
                self.referenced.extend(target.filter(|target| *target != hook));
            }
        }
        self.referenced.insert(directory);
        Ok(())
    }

    /// Adds the files that a command line names by their paths.
    fn add_scripts(&mut self, top: &Path, command: &[u8]) -> io::Result<()> {
        for word in command.split(|byte| b" \t\"'!;".contains(byte)).filter(|word| word.contains(&b'/')) {
            if let Some(script) = self.add_links_to(&top.join(OsStr::from_bytes(word)))?
                && self.base.find(&script)?.is_some_and(|found| found.status.is_file())
            {
                self.referenced.insert(script);
            }
        }
        Ok(())
    }

    /// Adds the symbolic links that lead to `path`, and returns where they lead, unless that is outside the base.
    fn add_links_to(&mut self, path: &Path) -> io::Result<Option<PathBuf>> {
        self.base.resolve(path, |link| self.referenced.extend([link.into()]))
    }

    fn is_referenced(&self, path: &Path, after: &Item) -> bool {
        let leads_to_one = || self.referenced.iter().any(|referenced| referenced.starts_with(path));
        let is_in_one = || path.ancestors().any(|ancestor| self.referenced.contains(ancestor));
        self.referenced.contains(path)
            || (is_in_one() && !is_sample(path, after))
            || (after.file_type().is_symlink() && leads_to_one())
    }

    fn affects_git_dir(&self, git_dir: &Path, change: &Change, after: &Item) -> io::Result<bool> {
        let relative = change.path.strip_prefix(git_dir).expect("the directory is an ancestor");
        let name = relative.iter().next().expect("the change is inside the directory");
        if !after.file_type().is_file() {
            // git would write through a link, or find a submodule's hooks behind it.
            Ok(true)
        } else if is_one_of(name, &CONFIG_NAMES) {
            Ok(!self.keeps_commands(change, after)?)
        } else if relative == "HEAD" && !git_dir.file_name().is_some_and(is_dot_git) {
            self.becomes_repository(git_dir)
        } else {
            Ok(is_one_of(name, &COMMAND_NAMES) && !is_sample(&change.path, after))
        }
    }

    /// Whether a configuration file differs from the host's in harmless settings only.
    fn keeps_commands(&self, change: &Change, after: &Item) -> io::Result<bool> {
        let commands = |text: Option<Vec<u8>>| -> Option<Vec<Setting>> {
            Some(config::parse(&text?)?.into_iter().filter(|setting| !setting.is_harmless()).collect())
        };
        if !after.has_data() {
            return Ok(false);
        }
        let on_host = commands(Some(self.base.read(&change.path, MAX_GIT_FILE_BYTES)?.unwrap_or_default()));
        Ok(on_host.is_some()
            && on_host == commands(after.content(self.base, &change.path, MAX_GIT_FILE_BYTES)?))
    }

    /// Whether a new `HEAD` would turn files that the host already has into hooks or configuration.
    fn becomes_repository(&self, directory: &Path) -> io::Result<bool> {
        if self.base.find(&directory.join("HEAD"))?.is_some_and(|head| head.status.is_file()) {
            return Ok(false);
        }
        for name in CONFIG_NAMES.iter().chain(&COMMAND_NAMES) {
            if self.base.find(&directory.join(name))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether the file is one of the examples that `git init` makes and that git never runs.
fn is_sample(path: &Path, item: &Item) -> bool {
    item.file_type().is_file()
        && path.extension().is_some_and(|extension| extension == "sample")
        && path.parent().is_some_and(|parent| parent.ends_with("hooks"))
}
