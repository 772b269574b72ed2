//! `smolder network`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use smolder_node::Namespace;
use smolder_proto::control::{ChangeNetworkRequest, NetworkDenial, NetworkDescription};

use crate::output::Output;
use crate::table;

#[derive(Args)]
pub struct Arguments {
    /// The sandbox's ID, its nerdctl or Docker name, a pod's NAMESPACE/POD, or a prefix of its ID
    sandbox: String,
    /// Allow only these destinations, such as pypi.org,*.github.com:443,192.0.2.0/24. They replace the sandbox's list
    #[arg(long, value_name = "RULES")]
    allow: Vec<String>,
    /// Deny these destinations. They replace the sandbox's list
    #[arg(long, value_name = "RULES")]
    deny: Vec<String>,
    /// Empty the sandbox's own two lists first
    #[arg(long)]
    clear: bool,
    /// List what the rules have denied
    #[arg(long, conflicts_with_all = ["allow", "deny", "clear"])]
    log: bool,
}

pub async fn run(arguments: &Arguments, namespace: &Namespace<'_>, output: Output) -> Result<ExitCode> {
    smolder_node::require_root()?;
    let description = change_and_describe(arguments, namespace)
        .await
        .with_context(|| format!("network {}", arguments.sandbox))?;
    if arguments.log {
        print_denials(&description.denials, output)
    } else {
        print_rules(&description, output)
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn change_and_describe(arguments: &Arguments, namespace: &Namespace<'_>) -> Result<NetworkDescription> {
    let list = |values: &[String]| (!values.is_empty()).then(|| values.join(","));
    let change = ChangeNetworkRequest {
        clear: arguments.clear,
        allow: list(&arguments.allow),
        deny: list(&arguments.deny),
    };
    let mut connection = namespace.connect(&arguments.sandbox).await?;
    if change != ChangeNetworkRequest::default() {
        connection.change_network(change).await?;
    }
    Ok(connection.network().await?)
}

fn print_rules(description: &NetworkDescription, output: Output) -> Result<()> {
    let NetworkDescription { sets, metadata, allows_spoofing, resolvers, .. } = description;
    let json = json!({
        "rules": Vec::from_iter(sets.iter().map(|set| json!({"source": set.source, "allow": set.allow, "deny": set.deny}))),
        "metadata": metadata,
        "allow_spoofing": allows_spoofing,
        "resolvers": resolvers,
    });
    let row =
        |source: &str, action: &str, rules: &str| [source, action, rules].map(|text| Some(text.to_owned()));
    let mut rows = Vec::new();
    if !metadata.is_empty() {
        rows.push(row("configuration", "deny", "the clouds' metadata addresses"));
    }
    for set in sets {
        let lists =
            [("allow", &set.allow), ("deny", &set.deny)].into_iter().filter(|(_, rules)| !rules.is_empty());
        rows.extend(lists.map(|(action, rules)| row(&set.source, action, &rules.join(", "))));
    }
    output.render(&json, || table::with_titles(["SOURCE", "ACTION", "DESTINATIONS"], rows))
}

fn print_denials(denials: &[NetworkDenial], output: Output) -> Result<()> {
    let json = |NetworkDenial { unix_millis, count, protocol, destination, reason }: &NetworkDenial| json!({"unix_millis": unix_millis, "count": count, "protocol": protocol, "destination": destination, "reason": reason});
    let row = |NetworkDenial { unix_millis, count, protocol, destination, reason }| {
        [table::date(unix_millis), count.to_string(), protocol, destination, reason]
            .map(|text| Some(text).filter(|text| !text.is_empty()))
    };
    let titles = ["TIME", "COUNT", "PROTOCOL", "DESTINATION", "REASON"];
    output.render(&Vec::from_iter(denials.iter().map(json)), || {
        table::with_titles(titles, denials.iter().cloned().map(row))
    })
}
