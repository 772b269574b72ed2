//! The host's durable copy of a guest's uppers, as a journal of changes.
//!
//! A save appends one *commit*, which costs only as much as what has changed. Each commit names its parent, so a guest
//! that has been rolled back goes on from the commit that it knew. The last commit, with its ancestors, gives the
//! present tree. When most of the file is out of date, a *compaction* replaces it by a file with one commit.
//!
//! An upper on disk keeps its own data. Its *index* is a journal with one commit, whose runs are blocks of that disk.
//!
//! The changes come from a guest, so none is trusted. Nothing is extracted, and what the changes can cost in disk
//! space and in memory is bounded. A save only appends the changes. Whatever puts them together into a tree runs in a parser
//! process, which has none of root's powers.
#![deny(missing_docs)]

mod error;
mod format;
mod journal;
mod runs;
mod saved;
mod saved_upper;
mod source;
mod stream;
mod transaction;
mod tree;
mod whole;

pub use self::error::Error;
pub use self::format::Usage;
pub use self::journal::Journal;
pub use self::saved::SavedUppers;
pub use self::saved_upper::SavedUpper;
pub use self::stream::{read_pieces, write_pieces};
pub use self::transaction::Transaction;
pub use self::whole::WholeSave;
