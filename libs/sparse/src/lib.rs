//! Copies, digests and measures sparse files without reading their holes.
//!
//! A copy keeps the holes of its source and, on XFS and Btrfs, shares the source's blocks by reflink.

#![deny(missing_docs)]

mod copy;
mod digest;
mod extents;
mod holes;
mod ranges;
mod sys;
mod usage;

pub use self::copy::{copy, copy_range, shares_blocks};
pub use self::digest::{Digest, digest, digest_after_first_block, digest_and_visit_extents};
pub use self::extents::extents;
pub use self::holes::has_exact_holes;
pub use self::ranges::{merge_ranges, overlaps};
pub use self::sys::{PhysicalExtent, copy_on_write_by_page, next_physical_extents, write_behind};
pub use self::usage::{UsageCounter, unshared_bytes, unshared_ranges};
