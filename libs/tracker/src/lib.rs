//! Follows the changes to the tmpfs that holds a guest's uppers, and reads them as of one instant.
//!
//! The kernel's fanotify events say which inodes have changed, so the cost of a save follows the changes and not
//! the size of the tree. Inodes are opened by file handle and described by number, so depth, renames and hard links
//! need no special care. Within a file, the hashes of its chunks show what has changed.
//!
//! Each event slows the process that causes it, so the tracker asks for few. It watches the whole filesystem only until
//! the first save. After that it watches each inode that has been saved. Creating and writing a new file then causes
//! only one event, which is about the file's directory.
//!
//! A write to a shared mapping causes no event, and on a tmpfs it need not change a timestamp either. Every file
//! that is open for writing therefore counts as possibly changed.
#![deny(missing_docs)]

mod chunks;
mod events;
mod handle;
mod inodes;
mod restored;
mod tracker;
mod write_log;

pub use self::restored::Restored;
pub use self::tracker::Tracker;
