//! The `[serve]` section of the configuration file.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use ipnet::Ipv4Net;
use serde::Deserialize;

/// The settings of `smolder serve`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServeConfig {
    /// The address to listen on.
    pub listen: SocketAddr,
    /// A PEM file with the server's certificate chain.
    pub tls_certificate: Option<PathBuf>,
    /// A PEM file with the server's private key.
    pub tls_key: Option<PathBuf>,
    /// Whether a proxy in front of the server provides TLS.
    pub behind_tls_proxy: bool,
    /// The domain beneath which sandboxes' ports have their host names.
    pub domain: Option<String>,
    /// Whether a sandbox's ports need no token, unless its creator says otherwise.
    pub public_ports: bool,
    /// The registries and repositories from which missing images are pulled.
    pub pull: Vec<String>,
    /// The image or checkpoint that each alias stands for.
    pub templates: BTreeMap<String, String>,
    /// The range from which sandboxes get their addresses.
    pub subnet: Ipv4Net,
}

impl Default for ServeConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7480).into(),
            tls_certificate: None,
            tls_key: None,
            behind_tls_proxy: false,
            domain: None,
            public_ports: false,
            pull: Vec::new(),
            templates: BTreeMap::new(),
            subnet: Ipv4Net::new_assert(Ipv4Addr::new(10, 74, 0, 0), 16),
        }
    }
}
