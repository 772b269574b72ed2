//! Generates the messages and the clients from the files in `api/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    let files = protox::compile(["snapshots.proto", "diff.proto", "content.proto"], ["api"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .include_file("api.rs")
        .compile_fds(files)?;
    Ok(())
}
