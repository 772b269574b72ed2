//! `smolder transfer`, by which a shim uses the bucket.

use std::io::{self, Read};

use anyhow::Result;
use smolder_config::Config;
use smolder_node::checkpoints::remote::transfer::{Job, Report};
use smolder_node::checkpoints::remote::{self, sleepers, states};
use tokio::sync::mpsc;

use crate::output::{notice, try_println};

pub async fn run(job: &str, config: &Config) -> Result<()> {
    let job = serde_json::from_str(job)?;
    if !matches!(job, Job::Page { .. } | Job::Discard(_)) {
        // The job may block its own thread, and must not go on beside the sandbox's next shim.
        std::thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(1)
        });
    }
    match job {
        Job::Page { namespace, name, dir } => {
            remote::page(config, &namespace, &name, &dir, input(), report).await?
        }
        Job::Revalidate { namespace, name } => remote::revalidate(config, &namespace, &name).await?,
        Job::Offload { namespace, dir } => sleepers::offload(config, &namespace, &dir).await?,
        Job::Fetch { namespace, dir } => sleepers::fetch(config, &namespace, &dir).await?,
        Job::Discard(id) => sleepers::discard(config, &id).await?,
        Job::Claim { name, pod } => states::claim(config, &name, &pod).await?,
        Job::Release(name) => {
            if !states::push_and_release(config, &name).await? {
                notice(format_args!("this node no longer has the claim to {name}, so nothing was pushed"));
            }
        }
    }
    Ok(())
}

/// Returns a channel that gets an item for each byte of stdin, and closes with stdin.
fn input() -> mpsc::UnboundedReceiver<()> {
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        io::stdin().lock().bytes().map_while(Result::ok).try_for_each(|_| sender.send(()))
    });
    receiver
}

fn report(report: Report) {
    try_println(serde_json::json!(report));
}
