//! Tests of the server alone, with no chroot around it.

mod bounds;
mod confinement;
mod fixture;
mod restore;
mod session;
mod shared_files;
