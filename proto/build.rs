//! Generates the Rust types of the protocols, and the table that the decode limits use.

#[path = "src/decode_limits/nesting.rs"]
mod nesting;

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_types::FileDescriptorSet;

/// The large variants of oneofs. Boxing these keeps every other variant small.
const BOXED_FIELDS: [&str; 5] = [
    ".smolder.agent.v1.Change.kind.attributes",
    ".smolder.agent.v1.Piece.kind.entry",
    ".smolder.agent.v1.Reply.result.response",
    ".smolder.agent.v1.Request.kind.create",
    ".smolder.agent.v1.Request.kind.exec",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=agent.proto");
    println!("cargo::rerun-if-changed=commands.proto");
    println!("cargo::rerun-if-changed=control.proto");
    #[cfg(feature = "control")]
    tonic_prost_build::configure()
        .extern_path(".smolder.agent.v1", "crate")
        .compile_fds(protox::compile(["control.proto"], ["."])?)?;

    let descriptors = protox::compile(["agent.proto"], ["."])?;
    write_nesting_table(&descriptors)?;
    let mut config = prost_build::Config::new();
    config.btree_map(["."]);
    for field in BOXED_FIELDS {
        config.boxed(field);
    }
    config.compile_fds(protox::compile(["commands.proto"], ["."])?)?;
    Ok(config.compile_fds(descriptors)?)
}

/// Writes the nesting table as a Rust expression, and the descriptors for the table's tests.
fn write_nesting_table(descriptors: &FileDescriptorSet) -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let rows: Vec<_> = nesting::table(descriptors).iter().map(|row| format!("&{row:?}")).collect();
    fs::write(out_dir.join("nesting_table.rs"), format!("&[{}]", rows.join(", ")))?;
    fs::write(out_dir.join("agent_descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(())
}
