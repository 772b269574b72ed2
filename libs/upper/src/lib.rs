//! Moves an overlay's upper directory between a guest and the host, as a stream of pieces.
//!
//! A piece is either an entry, which describes one name, or an extent of the latest entry's data.
//! `agent.proto` defines the stream. [`Pieces`] reads an upper, and [`Applier`] makes an upper's changes in a
//! tree. Both work relative to open directories, and follow no symbolic link.

#![deny(missing_docs)]

mod applier;
mod batch;
mod extents;
mod pieces;
mod pinned;

pub use self::applier::Applier;
pub use self::batch::{batch, size_bound};
pub use self::extents::Extents;
pub use self::pieces::Pieces;
pub use self::pinned::Pinned;
