//! Adds, removes and renames the entries of directories.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, CWD, RenameFlags};
use rustix::io::{Errno, Result};

use super::copy_up::{copy_up, copy_up_tree};
use super::layers::{Found, list, make_whiteout};
use super::tree::Tree;
use crate::nodes::fd_path;

/// A name in a directory.
type Name<'a> = (u64, &'a CStr);

/// Adds an entry. `create` makes it in the upper's directory, which it is given.
pub fn add(tree: &mut Tree, (parent, name): Name, create: impl FnOnce(&OwnedFd) -> Result<()>) -> Result<()> {
    if let Some(id) = tree.find(parent, name)? {
        tree.tidy(id);
        // The host has just added the name. ESTALE has the kernel look it up again, and never reaches the caller.
        return Err(Errno::STALE);
    }
    copy_up(tree, parent)?;
    let dir = &tree.upper(parent)?.fd;
    if tree.upper_at(parent, name)?.is_none() {
        return create(dir);
    }
    fs::unlinkat(dir, name, AtFlags::empty())?;
    create(dir).inspect_err(|_| make_whiteout(dir, name).unwrap_or_default())?;
    tree.with_child(parent, name, hide_lower_entries)
}

/// Adds a further name for the file `id`.
pub fn link(tree: &mut Tree, id: u64, name: Name) -> Result<()> {
    copy_up(tree, id)?;
    let source = fd_path(&tree.upper(id)?.fd);
    add(tree, name, |dir| fs::linkat(CWD, source, dir, name.1, AtFlags::SYMLINK_FOLLOW))
}

/// Removes an entry, which must be an empty directory if `is_dir`, and must not be a directory otherwise.
pub fn remove(tree: &mut Tree, (parent, name): Name, is_dir: bool) -> Result<()> {
    tree.with_child(parent, name, |tree, id| {
        check_replaceable(tree, id, is_dir)?;
        let is_in_lower = tree.lower_at(parent, name)?.is_some();
        copy_up(tree, parent)?;
        let dir = &tree.upper(parent)?.fd;
        if let Ok(upper) = tree.upper(id) {
            if is_dir {
                remove_whiteouts(&upper.fd)?;
            }
            fs::unlinkat(dir, name, if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
        }
        if is_in_lower {
            make_whiteout(dir, name)?;
        }
        tree.detach(parent, name);
        Ok(())
    })
}

/// Carries out a rename. A directory is copied up whole first, because what it shows of the share depends on its path.
pub fn rename(tree: &mut Tree, old: Name, new: Name, flags: RenameFlags) -> Result<()> {
    if flags.contains(RenameFlags::WHITEOUT) {
        return Err(Errno::INVAL);
    }
    tree.with_child(old.0, old.1, |tree, id| {
        check_is_known(tree, id)?;
        if flags.contains(RenameFlags::EXCHANGE) {
            return tree.with_child(new.0, new.1, |tree, other| {
                check_is_known(tree, other).and_then(|()| exchange(tree, [(id, old), (other, new)]))
            });
        }
        let is_dir = tree.get(id)?.kind().is_dir();
        let checked = tree.with_child(new.0, new.1, |tree, target| match flags {
            RenameFlags::NOREPLACE => Err(Errno::EXIST),
            _ => check_replaceable(tree, target, is_dir),
        });
        match checked {
            Ok(()) | Err(Errno::NOENT) => replace(tree, id, old, new),
            refused => refused,
        }
    })
}

/// Fails if the host has just put the file `id` in the place of the one that the kernel means to move. ESTALE has the
/// kernel look the name up again, and never reaches the caller.
fn check_is_known(tree: &Tree, id: u64) -> Result<()> {
    // One of the lookups is that of `with_child`.
    if tree.get(id)?.lookups > 1 { Ok(()) } else { Err(Errno::STALE) }
}

fn replace(tree: &mut Tree, id: u64, old: Name, new: Name) -> Result<()> {
    let is_in_lower = tree.lower_at(old.0, old.1)?.is_some();
    copy_up_tree(tree, id)?;
    copy_up(tree, new.0)?;
    let (old_dir, new_dir) = (&tree.upper(old.0)?.fd, &tree.upper(new.0)?.fd);
    let target = tree.upper_at(new.0, new.1)?;
    if tree.get(id)?.kind().is_dir() && target.as_ref().is_some_and(Found::is_whiteout) {
        // A directory cannot replace a whiteout, but the two can change places.
        fs::renameat_with(old_dir, old.1, new_dir, new.1, RenameFlags::EXCHANGE)?;
        if !is_in_lower {
            fs::unlinkat(old_dir, old.1, AtFlags::empty())?;
        }
    } else {
        if let Some(target) = target.filter(Found::is_dir) {
            remove_whiteouts(&target.node.fd)?;
        }
        let flags = if is_in_lower { RenameFlags::WHITEOUT } else { RenameFlags::empty() };
        fs::renameat_with(old_dir, old.1, new_dir, new.1, flags)?;
    }
    tree.detach(old.0, old.1);
    tree.detach(new.0, new.1);
    tree.attach(id, new.0, new.1)?;
    hide_lower_entries(tree, id)
}

fn exchange(tree: &mut Tree, files: [(u64, Name); 2]) -> Result<()> {
    let [(first, first_name), (second, second_name)] = files;
    files.iter().try_for_each(|&(id, _)| copy_up_tree(tree, id))?;
    let (first_dir, second_dir) = (&tree.upper(first_name.0)?.fd, &tree.upper(second_name.0)?.fd);
    fs::renameat_with(first_dir, first_name.1, second_dir, second_name.1, RenameFlags::EXCHANGE)?;
    files.iter().for_each(|(_, (parent, name))| tree.detach(*parent, name));
    tree.attach(first, second_name.0, second_name.1)?;
    tree.attach(second, first_name.0, first_name.1)?;
    files.iter().try_for_each(|&(id, _)| hide_lower_entries(tree, id))
}

/// Checks that `id` is an empty directory if `is_dir`, and that it is no directory otherwise.
fn check_replaceable(tree: &Tree, id: u64, is_dir: bool) -> Result<()> {
    match (tree.get(id)?.kind().is_dir(), is_dir) {
        (true, false) => Err(Errno::ISDIR),
        (false, true) => Err(Errno::NOTDIR),
        (true, true) if !tree.list(id)?.is_empty() => Err(Errno::NOTEMPTY),
        _ => Ok(()),
    }
}

/// Empties a directory of the upper that has nothing but whiteouts.
fn remove_whiteouts(dir: &OwnedFd) -> Result<()> {
    list(dir)?.iter().try_for_each(|(name, ..)| fs::unlinkat(dir, name, AtFlags::empty()))
}

/// Hides all that the share has beneath a directory which has just taken its path.
fn hide_lower_entries(tree: &mut Tree, id: u64) -> Result<()> {
    let lower = if tree.get(id)?.kind().is_dir() { tree.lower_dir(id)? } else { None };
    for (name, ..) in lower.map_or(Ok(Vec::new()), |lower| list(&lower.node.fd))? {
        match tree.upper_at(id, &name)? {
            None => make_whiteout(&tree.upper(id)?.fd, &name)?,
            Some(upper) if upper.is_dir() => tree.with_child(id, &name, hide_lower_entries)?,
            Some(_) => {}
        }
    }
    Ok(())
}
