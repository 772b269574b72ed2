//! Tests of files that several parties use at once, through real FUSE mounts. They need root and `python3`.

mod caching;
mod events;
mod guest;
mod mappings;
mod python;
mod sqlite;
mod staged;
