//! Saves the changes to each upper whose guest tracks them. That is the upper of a plain sandbox, or those of a pod with
//! `smolder.resume`.

use super::resources::HostResources;
use super::resume;
use crate::containers::{Containers, SaveIf};
use crate::error::Result;

/// Returns a future that saves the uppers one after another, and says whether any had changed. A failure does not keep the other
/// uppers from being saved.
pub fn save_all(
    resources: &HostResources,
    containers: &Containers,
    condition: SaveIf,
) -> impl Future<Output = Result<bool>> + use<> {
    let of_sandbox = containers.sandbox().upper.journal_writer(&resources.agent);
    let mut writers = Vec::from_iter(of_sandbox.map(|writer| (writer, resources.agent.clone())));
    writers.extend(resume::journal_writers(resources, containers));
    async move {
        let mut outcome = Ok(false);
        for (writer, agent) in writers {
            let saved = writer.save(&agent, condition).await;
            outcome = outcome.and_then(|had_changes| Ok(saved? || had_changes));
        }
        outcome
    }
}
