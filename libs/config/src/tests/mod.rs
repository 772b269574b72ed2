//! Tests of the configuration file and the annotations, through the public types.

mod annotations;
mod file;
mod pod;
