fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=agent.proto");
    println!("cargo::rerun-if-changed=control.proto");
    #[cfg(feature = "control")]
    tonic_prost_build::configure()
        .extern_path(".smolder.agent.v1", "crate")
        .compile_fds(protox::compile(["control.proto"], ["."])?)?;

    let files = protox::compile(["agent.proto"], ["."])?;
    let mut config = prost_build::Config::new();
    config.btree_map(["."]).boxed(".smolder.agent.v1.Request.kind.create");
    config.boxed(".smolder.agent.v1.Piece.kind.entry").boxed(".smolder.agent.v1.Reply.result.response");
    Ok(config.boxed(".smolder.agent.v1.Request.kind.exec").compile_fds(files)?)
}
