//! Tests of the real owner, its transitions and its link to the agent, with a simulated VM.

mod backend;
mod guest;
mod harness;
mod properties;
mod scenarios;
mod world;
