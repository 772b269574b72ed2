fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    let services = ["containers.proto", "images.proto", "leases.proto", "snapshots.proto", "tasks.proto"];
    let builder = tonic_prost_build::configure().build_server(false).btree_map(".").include_file("api.rs");
    Ok(builder.compile_fds(protox::compile(services, ["api"])?)?)
}
