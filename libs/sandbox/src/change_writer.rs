//! Collects the changes that a client sends, before the sandbox applies any of them. A stream that breaks off therefore
//! changes nothing, and a slow client never keeps the container frozen.

use std::path::Path;

use smolder_config::{Size, Upper};

use crate::containers::PieceBudget;
use crate::error::{Error, Result};
use crate::request::{Request, StorageRequest};
use crate::spool::{ChangeSpool, Changes};

/// The most trees that one stream may have. A container has one tree for its root and one for each staged
/// directory, and an undo sends each tree twice.
const MAX_TREES: usize = 1024;

/// Builds a [`StorageRequest::WriteChanges`] from a stream of changes.
pub struct ChangeWriter {
    spool: ChangeSpool,
    budget: PieceBudget,
    upper_size: Size,
    trees: usize,
    /// A tree has begun, and its empty last batch has not come yet.
    is_in_tree: bool,
}

impl ChangeWriter {
    pub(crate) fn new(dir: &Path, upper: &Upper) -> Self {
        Self {
            spool: ChangeSpool::new(dir),
            budget: PieceBudget::for_changes(upper, 0),
            upper_size: upper.size,
            trees: 0,
            is_in_tree: false,
        }
    }

    /// Takes the next message of the stream.
    pub async fn push(&mut self, changes: Changes) -> Result<()> {
        match &changes {
            Changes::Tree(tree) if Size(tree.bytes) > self.upper_size => {
                return Err(Error::Invalid(format!(
                    "that takes {} of its upper, where at most {} are free; see `smolder resize`",
                    Size(tree.bytes),
                    self.upper_size
                )));
            }
            Changes::Tree(_) if !self.is_in_tree && self.trees < MAX_TREES => {
                self.trees += 1;
                self.is_in_tree = true;
            }
            Changes::Pieces(pieces) if self.is_in_tree && self.budget.take(pieces) => {
                self.is_in_tree = !pieces.is_empty();
            }
            _ => return Err(Error::invalid("the changes are out of order or too large, so none were made")),
        }
        self.spool.push(changes).await
    }

    /// Returns the request that applies the changes.
    pub fn finish(self) -> Result<Request> {
        if self.is_in_tree {
            return Err(Error::invalid("the changes broke off, so none were made"));
        }
        Ok(Request::Storage(StorageRequest::WriteChanges(self.spool)))
    }
}
