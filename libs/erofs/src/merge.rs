//! A chain of blobs becomes one disk: their data areas in a row, and the merged tree behind them.

use std::collections::HashMap;
use std::fs::File;

use crate::budget::{Budget, Limits};
use crate::data::advance;
use crate::error::{EntryError, Error};
use crate::format::{self, BLOCK_BYTES, mode};
use crate::reader::{self, Blob};
use crate::tree::{Attributes, Content, Inherits, Node, NodeId, Tree, WHITEOUT};
use crate::{acl, layer, writer};

/// Writes the disk for `blobs`, lowest first, to the empty file `output` on their filesystem.
pub fn disk_from_blobs(blobs: &[File], output: &File, limits: Limits) -> Result<(), Error> {
    let merge = Merge::of(blobs, limits)?;
    let mut to = BLOCK_BYTES;
    for (file, blob) in blobs.iter().zip(&merge.layers) {
        let data = BLOCK_BYTES..u64::from(blob.metadata_block) * BLOCK_BYTES;
        smolder_sparse::copy_range(file, data.clone(), output, to).map_err(Error::Write)?;
        to += data.end - data.start;
    }
    writer::write(&merge.tree, output, merge.next_block, format::DISK_V1).map(drop)
}

/// Fails as [`disk_from_blobs`] would, without writing anything.
pub fn check_chain(blobs: &[File], limits: Limits) -> Result<(), Error> {
    Merge::of(blobs, limits).map(drop)
}

struct Merge {
    tree: Tree,
    layers: Vec<Blob>,
    next_block: u32,
    budget: Budget,
}

/// A directory of the layer in hand, its place in the merged tree, and what its path leads to in
/// each lower layer that has it, highest first.
struct Visit {
    source: NodeId,
    target: NodeId,
    beneath: Vec<(usize, NodeId)>,
}

impl Merge {
    fn of(blobs: &[File], limits: Limits) -> Result<Self, Error> {
        let tree = Tree::new(Attributes::of_omitted_directory(), Inherits::Nothing);
        let mut merge = Self { tree, layers: Vec::new(), next_block: 1, budget: Budget::new(limits) };
        for file in blobs {
            let mut blob = reader::read(file, &mut merge.budget)?;
            merge.apply(&mut blob.tree)?;
            merge.next_block = advance(merge.next_block, u64::from(blob.metadata_block - 1) * BLOCK_BYTES)?;
            merge.layers.push(blob);
        }
        Ok(merge)
    }

    /// Lays `layer` over the tree. Leaves its directories with the attributes that they inherited,
    /// since a higher layer may inherit them in turn.
    fn apply(&mut self, layer: &mut Tree) -> Result<(), Error> {
        let mut inherited = Vec::new();
        let mut placed = self.links_down(layer)?;
        let root = &mut self.tree[Tree::ROOT].attributes;
        *root = match layer.directory(Tree::ROOT).inherits {
            Inherits::Nothing => layer[Tree::ROOT].attributes.clone(),
            _ => Attributes { uid: root.uid, gid: root.gid, ..Attributes::of_omitted_directory() },
        };

        let inherits = |(_, node): (_, &Node)| {
            node.directory().is_some_and(|directory| directory.inherits != Inherits::Nothing)
        };
        let consulted = if layer.nodes().skip(1).any(inherits) { self.layers.len() } else { 0 };
        let beneath = (0..consulted).rev().map(|index| (index, Tree::ROOT)).collect();
        let mut pending = vec![Visit { source: Tree::ROOT, target: Tree::ROOT, beneath }];
        while let Some(visit) = pending.pop() {
            for (name, &source) in &layer.directory(visit.source).entries {
                let at = |error: EntryError| error.at(name);
                if let Some(directory) = layer[source].directory() {
                    let inside = self.directory(layer, &visit, name, source)?;
                    if directory.inherits != Inherits::Nothing {
                        inherited.push((source, inside.target));
                    }
                    pending.push(inside);
                } else if layer[source].content == WHITEOUT {
                    self.tree.directory_mut(visit.target).entries.remove(name);
                } else if let Some(&id) = placed.get(&source) {
                    self.tree.link(visit.target, name, id).map_err(at)?;
                } else {
                    let mut node = layer[source].clone();
                    if let Content::File { size: 1.., block } = &mut node.content {
                        *block += self.next_block - 1;
                    }
                    placed.insert(source, self.tree.add(visit.target, name, node).map_err(at)?);
                }
            }
        }
        for (source, target) in inherited {
            layer[source].attributes = self.tree[target].attributes.clone();
        }
        Ok(())
    }

    /// Finds the targets of the layer's links into lower layers, before the layer can hide them.
    fn links_down(&mut self, layer: &Tree) -> Result<HashMap<NodeId, NodeId>, Error> {
        let mut targets = HashMap::new();
        for (id, node) in layer.nodes() {
            let Content::LinkDown(path) = &node.content else { continue };
            let found = self.tree.link_target(path).ok().flatten();
            let target = found.ok_or_else(|| EntryError::BadLinkTarget.at(path))?;
            layer::restate(&mut self.tree[target], node.attributes.clone())
                .map_err(|error| error.at(path))?;
            targets.insert(id, target);
        }
        Ok(targets)
    }

    fn directory(
        &mut self,
        layer: &Tree,
        parent: &Visit,
        name: &[u8],
        source: NodeId,
    ) -> Result<Visit, Error> {
        let step = |&(index, from): &(usize, NodeId)| {
            let tree = &self.layers[index].tree;
            tree[from].directory()?;
            let found = tree.resolve(from, name).ok()?;
            found.missing.is_empty().then_some((index, found.node))
        };
        let beneath: Vec<_> = parent.beneath.iter().filter_map(step).collect();
        let (own, inherits) = (&layer[source].attributes, layer.directory(source).inherits);
        let attributes = inherit(own, inherits, self.namesake(&beneath), self.namesake(&parent.beneath));
        attributes.check_xattr_sizes().map_err(|error| error.at(name))?;
        self.budget.metadata(attributes.xattr_bytes().saturating_sub(layer[source].weight()))?;

        let merges = |&id: &NodeId| self.tree[id].directory().is_some() && !layer.directory(source).opaque;
        let target = match self.tree.child(parent.target, name).filter(merges) {
            Some(id) => {
                self.tree[id].attributes = attributes;
                id
            }
            None => self
                .tree
                .add_directory(parent.target, name, attributes, Inherits::Nothing)
                .map_err(|error| error.at(name))?,
        };
        Ok(Visit { source, target, beneath })
    }

    /// The directory that an omitted one inherits from. Like containerd, this asks the highest lower
    /// layer that has the path, whether or not the layers in between hide it.
    fn namesake(&self, beneath: &[(usize, NodeId)]) -> Option<&Attributes> {
        let &(index, id) = beneath.first()?;
        let node = &self.layers[index].tree[id];
        node.directory().map(|_| &node.attributes)
    }
}

/// A directory's own attributes, with what it takes from its namesake or from its parent's.
fn inherit(
    own: &Attributes,
    inherits: Inherits,
    namesake: Option<&Attributes>,
    parents: Option<&Attributes>,
) -> Attributes {
    let mut attributes = own.clone();
    match (inherits, namesake, parents) {
        (Inherits::Nothing, ..) => {}
        (_, Some(namesake), _) => {
            let mut xattrs = namesake.xattrs.clone();
            xattrs.retain(|name, _| !name.starts_with(b"trusted."));
            xattrs.append(&mut attributes.xattrs);
            attributes = Attributes { xattrs, ..*if inherits.is_omitted() { namesake } else { own } };
            acl::follow_mode(&mut attributes);
        }
        (Inherits::AllOrGroup, None, Some(parents)) if parents.permissions & mode::SETGID != 0 => {
            attributes.gid = parents.gid
        }
        _ => {}
    }
    attributes
}
