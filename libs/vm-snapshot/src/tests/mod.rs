//! Tests of whole snapshots. They need no Firecracker, because each test writes the diff files itself.

mod checksums;
mod formats;
mod layers;
mod locking;
mod model;
