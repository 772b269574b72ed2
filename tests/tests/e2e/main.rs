//! End-to-end tests. `hack/test e2e` runs them in the lab.

mod confinement;
mod images;
mod install;
mod limits;
mod pause;
mod recovery;
mod refusals;
mod sandbox;
mod streams;
mod tasks;
