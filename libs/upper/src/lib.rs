//! Moves an overlay's upper directory between a guest and the host, as a stream of pieces.
//!
//! A piece is an entry, which describes one name, or it is a further extended attribute or an extent of the
//! latest entry. `agent.proto` defines the stream. [`Pieces`] reads an upper, and [`Applier`] makes an upper's
//! changes in a tree. Both work relative to open directories, and follow no symbolic link.
//!
//! A container can nest directories as deeply as it has inodes. Nothing here therefore recurses, builds a
//! whole path, or keeps a descriptor for each level.

#![deny(missing_docs)]

mod applier;
pub mod archive;
mod attributes;
mod batch;
mod dir_source;
mod dir_stack;
mod disk_runs;
mod extents;
mod image_cursor;
mod inode_limit;
mod link_targets;
mod pieces;
mod pinned;
mod remove;
mod resolver;
mod source;

pub use self::applier::Applier;
pub use self::batch::{batch, change_size_bound, entry_pieces, size_bound, split_off_xattrs};
pub use self::dir_source::DirSource;
pub use self::extents::{Extents, without_zero_blocks};
pub use self::inode_limit::fit_inode_limit;
pub use self::pieces::Pieces;
pub use self::pinned::Pinned;
pub use self::remove::{remove_contents, remove_tree};
pub use self::resolver::{Resolver, is_whiteout};
pub use self::source::{Found, Source};
