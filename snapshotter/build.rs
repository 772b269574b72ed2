fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    let files = protox::compile(["snapshots.proto", "diff.proto", "content.proto"], ["api"])?;
    tonic_prost_build::configure().btree_map(".").bytes(".").include_file("api.rs").compile_fds(files)?;
    Ok(())
}
