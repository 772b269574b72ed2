//! The lists that `depmod` writes, which say which modules a name stands for and what each of them needs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::sys;

/// The contents of `modules.dep`, `modules.alias` and `modules.softdep`.
pub struct Index {
    dependencies: String,
    aliases: String,
    soft_dependencies: String,
}

impl Index {
    pub fn read(dir: &Path) -> Result<Self> {
        let read = |name| fs::read_to_string(dir.join(name)).with_context(|| format!("cannot read {name}"));
        Ok(Self {
            dependencies: read("modules.dep")?,
            aliases: read("modules.alias")?,
            soft_dependencies: read("modules.softdep")?,
        })
    }

    /// Returns the files to load for a module's name or alias, each after those that it needs.
    pub fn files_for(&self, name: &str) -> Vec<&str> {
        let mut plan = Plan { index: self, modules: self.modules(), visited: Vec::new(), files: Vec::new() };
        plan.add_name(name);
        plan.files
    }

    /// Returns each module's file and the list of the files that it depends on, by the module's name.
    fn modules(&self) -> BTreeMap<String, (&str, &str)> {
        let lines = self.dependencies.lines().filter_map(|line| line.split_once(':'));
        lines.map(|(file, dependencies)| (module_name(file), (file, dependencies))).collect()
    }

    fn modules_with_alias(&self, name: &str) -> impl Iterator<Item = &str> {
        let aliases = self.aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
        aliases.filter(move |(pattern, _)| alias_matches(pattern, name)).map(|(_, module)| module)
    }

    /// Returns the names that follow `section`, which is `pre:` or `post:`, in a module's `softdep` lines.
    fn soft_dependencies(&self, module: &str, section: &str) -> Vec<&str> {
        let lines =
            self.soft_dependencies.lines().filter_map(|line| line.strip_prefix("softdep ")?.split_once(' '));
        let lists =
            lines.filter(|&(name, _)| name == module).filter_map(|(_, rest)| rest.split_once(section));
        lists.flat_map(|(_, list)| list.split_whitespace().take_while(|word| !word.ends_with(':'))).collect()
    }
}

/// Puts the files of some modules in the order in which they must be loaded.
struct Plan<'a> {
    index: &'a Index,
    modules: BTreeMap<String, (&'a str, &'a str)>,
    visited: Vec<&'a str>,
    files: Vec<&'a str>,
}

impl Plan<'_> {
    fn add_name(&mut self, name: &str) {
        let module = name.replace('-', "_");
        if self.modules.contains_key(&module) {
            return self.add_module(&module);
        }
        for module in self.index.modules_with_alias(name) {
            self.add_module(module);
        }
    }

    fn add_module(&mut self, module: &str) {
        let Some(&(file, dependencies)) = self.modules.get(module) else { return };
        if self.visited.contains(&file) {
            return;
        }
        self.visited.push(file);
        for dependency in dependencies.split_whitespace().rev() {
            self.add_module(&module_name(dependency));
        }
        self.add_soft_dependencies(module, "pre:");
        self.files.push(file);
        self.add_soft_dependencies(module, "post:");
    }

    fn add_soft_dependencies(&mut self, module: &str, section: &str) {
        for name in self.index.soft_dependencies(module, section) {
            self.add_name(name);
        }
    }
}

/// Returns the name of the module in a file such as `kernel/drivers/md/dm-mod.ko.xz`.
fn module_name(file: &str) -> String {
    let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
    name.split_once('.').map_or(name, |(stem, _)| stem).replace('-', "_")
}

/// Compares as `modprobe` does, for which a hyphen and an underscore are the same.
fn alias_matches(pattern: &str, name: &str) -> bool {
    if pattern.contains(['*', '?', '[']) {
        return sys::glob_matches(pattern, name);
    }
    let normalize = |byte| if byte == b'-' { b'_' } else { byte };
    pattern.bytes().map(normalize).eq(name.bytes().map(normalize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_an_alias_gives_its_files_after_all_that_they_need() {
        let index = Index {
            dependencies: "net/nf_nat.ko.xz: net/nf_conntrack.ko.xz lib/libcrc32c.ko.xz\n\
                           net/nf_conntrack.ko.xz: lib/libcrc32c.ko.xz\n\
                           lib/libcrc32c.ko.xz:\n\
                           crypto/crc32c-intel.ko.xz:\n\
                           block/loop.ko:\n"
                .into(),
            aliases:
                "# Aliases\nalias crc32c crc32c_intel\nalias block-major-7-* loop\nalias nf-nat-2 nf_nat\n"
                    .into(),
            soft_dependencies: "softdep libcrc32c pre: crc32c post: loop nf_nat\nsoftdep loop crc32c\n"
                .into(),
        };
        let nat = [
            "crypto/crc32c-intel.ko.xz",
            "lib/libcrc32c.ko.xz",
            "block/loop.ko",
            "net/nf_conntrack.ko.xz",
            "net/nf_nat.ko.xz",
        ];
        assert_eq!(index.files_for("nf-nat"), nat);
        assert_eq!(index.files_for("nf_nat_2"), nat);
        assert_eq!(index.files_for("block-major-7-3"), ["block/loop.ko"]);
        assert_eq!(index.files_for("net-pf-99"), [""; 0]);
    }
}
