//! One containerd namespace of the node, in which the names that users give are resolved.

use smolder_config::Config;
use smolder_config::names::DOCKER_NAMESPACE;
use tokio::sync::OnceCell;

use crate::containers::{self, KnownContainer};
use crate::control::Connection;
use crate::error::{Error, Result};
use crate::key::{Component, Key};
use crate::names;
use crate::node::{Freshness, Node};
use crate::sandbox::{Sandbox, State};

/// The namespace that containerd's clients use when they are given none.
pub const DEFAULT_NAMESPACE: &str = "default";
/// containerd's namespace for all pods.
pub(crate) const KUBERNETES_NAMESPACE: &str = "k8s.io";

/// A view of one containerd namespace, for one command or request.
///
/// The view caches the list of sandboxes that names are resolved against, so it must not be kept for long.
pub struct Namespace<'a> {
    node: &'a Node,
    name: Component,
    /// Filled only when a name is not the exact ID of a live sandbox, and once for any number of names.
    sandboxes: OnceCell<Vec<Sandbox>>,
}

/// What a name resolves to when containers with no task count too.
pub(crate) enum Target<'a> {
    Live(Connection<'a>),
    Stopped(Box<KnownContainer>),
}

impl<'a> Namespace<'a> {
    /// Creates the view. An empty name means the default namespace, as in containerd's own client library.
    pub fn new(node: &'a Node, name: &str) -> Result<Self> {
        let name = if name.is_empty() { DEFAULT_NAMESPACE } else { name };
        let name = Component::new(name)
            .ok_or_else(|| Error::InvalidArgument(format!("{name:?} is not a namespace")))?;
        Ok(Self { node, name, sandboxes: OnceCell::new() })
    }

    /// Returns the node that the namespace is on.
    pub fn node(&self) -> &'a Node {
        self.node
    }

    /// Returns the namespace's name.
    pub fn name(&self) -> &Component {
        &self.name
    }

    pub(crate) fn config(&self) -> &'a Config {
        self.node.config()
    }

    /// Describes the sandbox that `name` means: its ID, its nerdctl or Docker name, a pod's `namespace/pod`, or a prefix
    /// of its ID.
    pub async fn describe(&self, name: &str) -> Result<Sandbox> {
        if let Some(key) = Key::new(self.name.as_str(), name)
            && let Some(sandbox) = self.node.describe(&key, Freshness::Current).await?
        {
            return Ok(sandbox);
        }
        let found = self.search(name).await?;
        Ok(self.node.describe(&found.key, Freshness::Current).await?.unwrap_or(found))
    }

    /// Connects to the shim of the sandbox that `name` means.
    pub async fn connect(&self, name: &str) -> Result<Connection<'a>> {
        if let Some(key) = Key::new(self.name.as_str(), name)
            && let Some(connection) = self.node.connect(&key).await?
        {
            return Ok(connection);
        }
        let sandbox = self.search(name).await?;
        if sandbox.state == State::Stored {
            return Err(Error::Stored);
        }
        self.node.connect(&sandbox.key).await?.ok_or_else(|| Error::precondition("its task has just ended"))
    }

    /// Resolves `name` to a sandbox with a live task, or else to a container whose task has ended.
    pub(crate) async fn target(&self, name: &str) -> Result<Target<'a>> {
        let (name, error_if_absent) = match self.describe(name).await {
            Ok(sandbox) if sandbox.state == State::Stopped => {
                (sandbox.key.id.as_str().to_owned(), Error::precondition("it has stopped"))
            }
            Ok(sandbox) => {
                return self.node.connect(&sandbox.key).await?.map(Target::Live).ok_or(Error::StoredChanges);
            }
            Err(error) => (name.to_owned(), error),
        };
        let containers = self.containers().await?;
        let container = names::resolve(&containers, &name)?.ok_or(error_if_absent)?;
        Ok(Target::Stopped(Box::new(container.clone())))
    }

    /// Lists the namespace's sandboxes, in order of namespace and ID.
    pub async fn sandboxes(&self, freshness: Freshness) -> Result<Vec<Sandbox>> {
        let mut sandboxes = Vec::new();
        for name in self.searched_names() {
            sandboxes.extend(self.node.list(Some(&name), freshness).await?);
        }
        Ok(sandboxes)
    }

    /// Lists the namespace's containers, with or without a task.
    pub(crate) async fn containers(&self) -> Result<Vec<KnownContainer>> {
        let mut known = Vec::new();
        for name in self.searched_names() {
            known.extend(containers::list(self.config(), name.as_str()).await?);
        }
        Ok(known)
    }

    /// Returns the containerd namespaces in which names are looked up. Docker's users know nothing of namespaces, so the
    /// default namespace includes Docker's.
    fn searched_names(&self) -> impl Iterator<Item = Component> {
        let docker = Component::new(DOCKER_NAMESPACE).filter(|_| self.name.as_str() == DEFAULT_NAMESPACE);
        [self.name.clone()].into_iter().chain(docker)
    }

    /// Resolves a name that is not the exact ID of a live sandbox.
    async fn search(&self, name: &str) -> Result<Sandbox> {
        // Only a pod's name has a slash. Users do not think of a pod as being in a containerd namespace, so
        // all namespaces are searched.
        if name.contains('/') {
            let mut pods = self.node.list(None, Freshness::LastKnown).await?;
            // Kubelet keeps a pod's stopped sandbox beside its new one.
            if pods.iter().any(|pod| pod.name.as_deref() == Some(name) && pod.state != State::Stopped) {
                pods.retain(|pod| pod.state != State::Stopped);
            }
            return select(&pods, name, KUBERNETES_NAMESPACE);
        }
        let sandboxes = self.sandboxes.get_or_try_init(|| self.sandboxes(Freshness::LastKnown)).await?;
        select(sandboxes, name, self.name.as_str())
    }
}

fn select(sandboxes: &[Sandbox], name: &str, namespace: &str) -> Result<Sandbox> {
    names::resolve(sandboxes, name)?.cloned().ok_or_else(|| Error::NoSuchSandbox {
        name: name.into(),
        namespace: namespace.into(),
        has_nameless: sandboxes
            .iter()
            .any(|sandbox| matches!(sandbox.state, State::Stored | State::Unreachable)),
    })
}
