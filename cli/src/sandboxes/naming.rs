//! From what a person typed to one sandbox: its exact ID, else its nerdctl name or its pod's
//! `namespace/pod`, else the start of its ID.

use anyhow::{Result, anyhow, bail, ensure};
use tokio::sync::OnceCell;

use super::KUBERNETES;
use super::control::Connection;
use super::key::{Component, Key};
use super::node::Node;
use super::sandbox::{Sandbox, State};

pub struct Finder<'a> {
    node: &'a Node,
    namespace: &'a Component,
    /// Made only for what is no exact ID, and once however many names there are.
    listing: OnceCell<Result<Vec<Sandbox>>>,
}

impl<'a> Finder<'a> {
    pub fn new(node: &'a Node, namespace: &'a Component) -> Self {
        Self { node, namespace, listing: OnceCell::new() }
    }

    pub async fn describe(&self, typed: &str) -> Result<Sandbox> {
        if let Some(key) = self.as_id(typed)
            && let Some(sandbox) = self.node.describe(&key).await?
        {
            return Ok(sandbox);
        }
        self.search(typed).await
    }

    pub async fn connect(&self, typed: &str) -> Result<Connection<'a>> {
        if let Some(key) = self.as_id(typed)
            && let Some(connection) = self.node.connect(&key).await?
        {
            return Ok(connection);
        }
        let Sandbox { key, state, .. } = self.search(typed).await?;
        ensure!(
            state != State::Stored,
            "it is stored on disk and has no task; start the container (`ctr task start` or `nerdctl start`) \
             to continue it"
        );
        self.node.connect(&key).await?.ok_or_else(|| anyhow!("its task has just ended"))
    }

    fn as_id(&self, typed: &str) -> Option<Key> {
        Key::new(self.namespace.as_str(), typed)
    }

    /// For what is not the ID of a live sandbox.
    async fn search(&self, typed: &str) -> Result<Sandbox> {
        // No other name has a slash, and nobody thinks of a pod as being in containerd's namespace.
        if typed.contains('/') {
            let mut pods = self.node.list(None).await?;
            // Kubelet keeps a pod's last sandbox beside its new one.
            if pods.iter().any(|pod| pod.name.as_deref() == Some(typed) && pod.state != State::Stopped) {
                pods.retain(|pod| pod.state != State::Stopped);
            }
            return pick(&pods, typed, KUBERNETES).cloned();
        }
        let listing = self.listing.get_or_init(|| self.node.list(Some(self.namespace))).await;
        let sandboxes = listing.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        pick(sandboxes, typed, self.namespace.as_str()).cloned()
    }
}

fn pick<'a>(sandboxes: &'a [Sandbox], typed: &str, namespace: &str) -> Result<&'a Sandbox> {
    // An unset shell variable would otherwise be the start of every ID.
    ensure!(!typed.is_empty(), "a sandbox's name cannot be empty");
    let rules: [&dyn Fn(&Sandbox) -> bool; 3] = [
        &|sandbox| sandbox.key.id.as_str() == typed,
        &|sandbox| sandbox.name.as_deref() == Some(typed),
        &|sandbox| sandbox.key.id.as_str().starts_with(typed),
    ];
    for rule in rules {
        match sandboxes.iter().filter(|sandbox| rule(sandbox)).collect::<Vec<_>>()[..] {
            [] => {}
            [one] => return Ok(one),
            ref many => {
                let ids: Vec<_> = many.iter().take(5).map(|sandbox| sandbox.key.id.as_str()).collect();
                let (ids, more) = (ids.join(", "), if many.len() > ids.len() { ", ..." } else { "" });
                bail!(
                    "{typed:?} is ambiguous: it fits {} sandboxes ({ids}{more}); give a full ID",
                    many.len()
                );
            }
        }
    }
    let nameless =
        sandboxes.iter().any(|sandbox| matches!(sandbox.state, State::Stored | State::Unreachable));
    let caveat = if nameless { ", where stored and unreachable ones go by ID alone" } else { "" };
    bail!("no sandbox {typed:?} in namespace {namespace:?}{caveat}; see `smolder ls -A`")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(typed: &str) -> Result<String, String> {
        let sandboxes = [("ab", "web"), ("abc", "ab"), ("abd", "cd"), ("cde", "twin"), ("ef", "twin")]
            .map(|(id, name)| Sandbox::example(id, name));
        let found = pick(&sandboxes, typed, "default").map_err(|error| error.to_string())?;
        Ok(found.key.id.as_str().to_owned())
    }

    #[test]
    fn an_id_beats_a_name_and_a_name_beats_a_prefix() {
        for (typed, id) in [("ab", "ab"), ("web", "ab"), ("cd", "abd"), ("c", "cde")] {
            assert_eq!(find(typed).as_deref(), Ok(id));
        }
    }

    #[test]
    fn nothing_is_guessed() {
        for (typed, message) in [
            ("a", "ambiguous: it fits 3 sandboxes (ab, abc, abd)"),
            ("twin", "ambiguous: it fits 2"),
            ("we", "no sandbox \"we\" in namespace \"default\""),
            ("", "cannot be empty"),
        ] {
            let error = find(typed).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
    }
}
