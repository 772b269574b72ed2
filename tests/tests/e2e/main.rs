//! End-to-end tests. `hack/test e2e` runs them in the lab.

mod checkpoints;
mod confinement;
mod continuation;
mod control;
mod durability;
mod full_disk;
mod hooks;
mod images;
mod install;
mod limits;
mod logs;
mod network;
mod pause;
mod recovery;
mod refusals;
mod sandbox;
mod shared_files;
mod shares;
mod snapshots;
mod sockets;
mod spill;
mod standby;
mod storage;
mod streams;
mod tasks;
mod upper;
