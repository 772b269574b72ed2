//! `smolder serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use smolder_config::Config;

/// Each flag overrides the key of its name in the configuration's `[serve]`.
#[derive(Args)]
pub struct Arguments {
    /// Listen on this IP address and port [default: 127.0.0.1:7480]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Use TLS, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_certificate: Option<PathBuf>,
    /// The PEM file with the certificate's private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Allow plain HTTP on any address, because a proxy in front of the server provides TLS
    #[arg(long)]
    behind_tls_proxy: bool,
}

pub fn run(arguments: Arguments, mut config: Config) -> Result<ExitCode> {
    let serve = &mut config.serve;
    serve.listen = arguments.listen.unwrap_or(serve.listen);
    serve.tls_certificate = arguments.tls_certificate.or(serve.tls_certificate.take());
    serve.tls_key = arguments.tls_key.or(serve.tls_key.take());
    serve.behind_tls_proxy |= arguments.behind_tls_proxy;
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let Err(error) = runtime.block_on(smolder_api::serve(config));
    Err(error.into())
}
