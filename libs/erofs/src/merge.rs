//! Merges a chain of blobs into one disk: the blobs' data areas in a row, followed by the merged tree.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use crate::data::{check_disk_size, end_block};
use crate::error::{EntryError, Error};
use crate::format::{BLOCK_BYTES, Volume, mode};
use crate::limits::{Budget, Limits};
use crate::reader::{self, Blob};
use crate::tree::{Attributes, Content, Inherits, NodeId, Tree, WHITEOUT};
use crate::{acl, from_tar, writer};

/// Writes the disk for `blobs`, which come lowest first, to the empty file `output` on the blobs' filesystem.
/// Returns, for each blob, the range of the disk that holds its data.
pub fn disk_from_blobs(blobs: &[File], output: &File, limits: Limits) -> Result<Vec<Range<u64>>, Error> {
    let merger = Merger::merge(blobs, limits)?;
    let mut output_offset = BLOCK_BYTES;
    let mut areas = Vec::new();
    for (file, blob) in blobs.iter().zip(&merger.layers) {
        let data = BLOCK_BYTES..u64::from(blob.metadata_block) * BLOCK_BYTES;
        smolder_sparse::copy_range(file, data.clone(), output, output_offset).map_err(Error::Write)?;
        let end = output_offset + data.end - data.start;
        areas.push(output_offset..end);
        output_offset = end;
    }
    writer::write(&merger.tree, output, merger.next_block, Volume::Disk)?;
    Ok(areas)
}

/// Checks that `blobs` can be merged. This fails as [`disk_from_blobs`] would, but writes nothing.
pub fn check_chain(blobs: &[File], limits: Limits) -> Result<(), Error> {
    Merger::merge(blobs, limits).map(drop)
}

/// The state of a merge, to which layers are applied from the lowest up.
struct Merger {
    /// The tree that the layers so far make together.
    tree: Tree,
    /// The layers that have been applied, lowest first.
    layers: Vec<Blob>,
    /// The block of the disk at which the next layer's data begins.
    next_block: u32,
    budget: Budget,
}

/// A directory of the layer that is being applied.
struct DirVisit {
    /// The directory in the layer's own tree.
    source: NodeId,
    /// The directory in the merged tree.
    target: NodeId,
    /// What the directory's path leads to in each lower layer that has that path, highest layer first.
    lowers: Vec<LowerNode>,
}

/// A node of a layer that has already been applied.
#[derive(Clone, Copy)]
struct LowerNode {
    /// The layer's index in [`Merger::layers`].
    layer: usize,
    node: NodeId,
}

impl Merger {
    fn merge(blobs: &[File], limits: Limits) -> Result<Self, Error> {
        let mut merger = Self {
            tree: Tree::new(Attributes::of_omitted_directory(), Inherits::Nothing),
            layers: Vec::new(),
            next_block: 1,
            budget: Budget::new(limits),
        };
        for file in blobs {
            let mut blob = reader::read_layer(file, &mut merger.budget)?;
            let data_bytes = u64::from(blob.metadata_block - 1) * BLOCK_BYTES;
            let data_end = end_block(merger.next_block, data_bytes)?;
            check_disk_size(data_end)?;
            merger.apply(&mut blob.tree)?;
            merger.next_block = data_end;
            merger.layers.push(blob);
        }
        Ok(merger)
    }

    /// Lays `layer` over the merged tree. The layer's directories are left with the attributes that they
    /// inherited, since a higher layer may inherit those attributes in turn.
    fn apply(&mut self, layer: &mut Tree) -> Result<(), Error> {
        // For each file of the layer that is in the merged tree already, the node that it has there.
        let mut merged_files = self.resolve_lower_links(layer)?;
        self.apply_root_attributes(layer);

        let mut inheriting_dirs = Vec::new();
        let mut pending =
            vec![DirVisit { source: Tree::ROOT, target: Tree::ROOT, lowers: self.lower_roots(layer) }];
        while let Some(parent) = pending.pop() {
            for (name, &source) in &layer.directory(parent.source).entries {
                if let Some(directory) = layer[source].directory() {
                    let child = self.apply_directory(layer, &parent, name, source)?;
                    if directory.inherits != Inherits::Nothing {
                        inheriting_dirs.push((source, child.target));
                    }
                    pending.push(child);
                } else if layer[source].content == WHITEOUT {
                    self.tree.directory_mut(parent.target).entries.remove(name);
                } else if let Some(&id) = merged_files.get(&source) {
                    self.tree.link(parent.target, name, id).map_err(|error| error.at(name))?;
                } else {
                    let mut node = layer[source].clone();
                    // The blob's data begins at block 1, and moves to `next_block` in the disk.
                    move_data(&mut node.content, self.next_block - 1);
                    let id = self.tree.add(parent.target, name, node).map_err(|error| error.at(name))?;
                    merged_files.insert(source, id);
                }
            }
        }
        for (source, target) in inheriting_dirs {
            layer[source].attributes = self.tree[target].attributes.clone();
        }
        Ok(())
    }

    /// Finds the target of each of the layer's hard links into lower layers, and gives the target the link's
    /// attributes. This must come first, since the layer may also hide the target's old name.
    fn resolve_lower_links(&mut self, layer: &Tree) -> Result<HashMap<NodeId, NodeId>, Error> {
        let mut targets = HashMap::new();
        for (id, node) in layer.nodes() {
            let Content::LowerLink(path) = &node.content else { continue };
            let Ok(Some(target)) = self.tree.link_target(path) else {
                return Err(EntryError::BadLinkTarget.at(path));
            };
            from_tar::set_attributes(&mut self.tree[target], node.attributes.clone())
                .map_err(|error| error.at(path))?;
            targets.insert(id, target);
        }
        Ok(targets)
    }

    /// Sets the attributes of the merged root. A layer that does not describe its root keeps only the owner.
    fn apply_root_attributes(&mut self, layer: &Tree) {
        let root = &mut self.tree[Tree::ROOT].attributes;
        *root = match layer.directory(Tree::ROOT).inherits {
            Inherits::Nothing => layer[Tree::ROOT].attributes.clone(),
            _ => Attributes { uid: root.uid, gid: root.gid, ..Attributes::of_omitted_directory() },
        };
    }

    /// Returns the roots of the lower layers, highest first. If no directory of `layer` inherits anything,
    /// the list is empty, which saves looking up every directory in every lower layer.
    fn lower_roots(&self, layer: &Tree) -> Vec<LowerNode> {
        let mut subdirectories = layer.nodes().skip(1).filter_map(|(_, node)| node.directory());
        if subdirectories.all(|directory| directory.inherits == Inherits::Nothing) {
            return Vec::new();
        }
        (0..self.layers.len()).rev().map(|layer| LowerNode { layer, node: Tree::ROOT }).collect()
    }

    /// Creates or updates the merged directory for `source`, which is the entry `name` of `parent`.
    fn apply_directory(
        &mut self,
        layer: &Tree,
        parent: &DirVisit,
        name: &[u8],
        source: NodeId,
    ) -> Result<DirVisit, Error> {
        let directory = layer.directory(source);
        let lowers: Vec<_> =
            parent.lowers.iter().filter_map(|&lower| self.lower_child(lower, name)).collect();
        let attributes = inherit(
            &layer[source].attributes,
            directory.inherits,
            self.lower_attributes(&lowers),
            self.lower_attributes(&parent.lowers),
        );
        attributes.check_xattr_sizes().map_err(|error| error.at(name))?;
        self.budget
            .charge_metadata(attributes.xattr_heap_bytes().saturating_sub(layer[source].heap_bytes()))?;

        let target = match self.tree.child(parent.target, name) {
            Some(id) if self.tree[id].is_directory() && !directory.opaque => {
                self.tree[id].attributes = attributes;
                id
            }
            _ => self
                .tree
                .add_directory(parent.target, name, attributes, Inherits::Nothing)
                .map_err(|error| error.at(name))?,
        };
        Ok(DirVisit { source, target, lowers })
    }

    /// Looks up `name` in a directory of a lower layer, and follows symbolic links within that layer.
    fn lower_child(&self, parent: LowerNode, name: &[u8]) -> Option<LowerNode> {
        let tree = &self.layers[parent.layer].tree;
        if !tree[parent.node].is_directory() {
            return None;
        }
        let resolved = tree.resolve(parent.node, name).ok()?;
        resolved.missing.is_empty().then_some(LowerNode { layer: parent.layer, node: resolved.node })
    }

    /// Returns the attributes that an omitted directory inherits. As in containerd, they come from the
    /// highest lower layer that has the path, even if a layer in between hides that path.
    fn lower_attributes(&self, lowers: &[LowerNode]) -> Option<&Attributes> {
        let highest = lowers.first()?;
        let node = &self.layers[highest.layer].tree[highest.node];
        node.is_directory().then_some(&node.attributes)
    }
}

/// Adds `distance` to the addresses of a regular file's data.
fn move_data(content: &mut Content, distance: u32) {
    match content {
        Content::File { size: 1.., block } => *block += distance,
        Content::Compressed(file) => file.block += distance,
        Content::Fragment(fragment) => fragment.offset += u64::from(distance) * BLOCK_BYTES,
        Content::Sparse(file) => file.runs.iter_mut().for_each(|run| run.block += distance),
        _ => {}
    }
}

/// Combines a directory's `own` attributes with what it inherits. `lower` has the attributes of the same
/// directory in the lower layers, and `lower_parent` has those of its parent there.
fn inherit(
    own: &Attributes,
    inherits: Inherits,
    lower: Option<&Attributes>,
    lower_parent: Option<&Attributes>,
) -> Attributes {
    match (inherits, lower, lower_parent) {
        (Inherits::Nothing, ..) => own.clone(),
        (_, Some(lower), _) => {
            let mut xattrs = lower.xattrs.clone();
            xattrs.retain(|name, _| !name.starts_with(b"trusted."));
            xattrs.extend(own.xattrs.clone());
            let base = if inherits.is_omitted() { lower } else { own };
            let mut attributes = Attributes { xattrs, ..*base };
            acl::sync_with_mode(&mut attributes);
            attributes
        }
        (Inherits::AllOrGroup, None, Some(parent)) if parent.permissions & mode::SETGID != 0 => {
            Attributes { gid: parent.gid, ..own.clone() }
        }
        _ => own.clone(),
    }
}
