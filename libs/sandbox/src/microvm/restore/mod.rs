//! Starts a sandbox's VM from a snapshot.
//!
//! A restore has three steps. [`plan`] makes every check that can refuse it, and changes nothing. [`install`] puts the
//! right snapshot in the sandbox's directory. [`run`] loads that snapshot, binds the frozen guest to the task, and lets
//! it run.

pub mod install;
pub mod plan;
pub mod run;
