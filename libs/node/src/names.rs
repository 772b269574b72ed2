//! The one rule by which a name that a user gives matches sandboxes.
//!
//! An exact ID wins. Next comes the nerdctl name or a pod's `namespace/pod`, and last a prefix of the ID. The
//! rule applies alike to live sandboxes, to containers with no task, and to the origins of checkpoints.

use smolder_containerd::Container;
use smolder_vm_snapshot::Record;

use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

/// Something that has a sandbox's ID, and perhaps its name.
pub(crate) trait Named {
    fn id(&self) -> &str;
    fn name(&self) -> Option<&str>;
}

impl Named for Sandbox {
    fn id(&self) -> &str {
        self.key.id.as_str()
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

impl Named for Container {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> Option<&str> {
        self.labels.get("nerdctl/name").map(String::as_str)
    }
}

impl Named for Record {
    fn id(&self) -> &str {
        &self.origin.sandbox
    }

    fn name(&self) -> Option<&str> {
        Some(self.origin.sandbox_name.as_str()).filter(|name| !name.is_empty())
    }
}

/// Returns the candidates that match `name` in the best way that any does.
pub(crate) fn best_matches<'a, T: Named>(
    candidates: impl IntoIterator<Item = &'a T> + Clone,
    name: &str,
) -> Result<Vec<&'a T>> {
    // An unset shell variable would otherwise be a prefix of every ID.
    if name.is_empty() {
        return Err(Error::InvalidArgument("a sandbox's name cannot be empty".into()));
    }
    let rules: [fn(&T, &str) -> bool; 3] = [
        |candidate, name| candidate.id() == name,
        |candidate, name| candidate.name() == Some(name),
        |candidate, name| candidate.id().starts_with(name),
    ];
    for rule in rules {
        let matches: Vec<_> =
            candidates.clone().into_iter().filter(|candidate| rule(candidate, name)).collect();
        if !matches.is_empty() {
            return Ok(matches);
        }
    }
    Ok(Vec::new())
}

/// Returns the candidate that `name` means, if any, and fails if it could mean several.
pub(crate) fn resolve<'a, T: Named>(candidates: &'a [T], name: &str) -> Result<Option<&'a T>> {
    let matches = best_matches(candidates, name)?;
    if matches.len() > 1 {
        let ids = matches.iter().map(|candidate| candidate.id().to_owned()).collect();
        return Err(Error::Ambiguous { name: name.into(), ids });
    }
    Ok(matches.first().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(name: &str) -> Result<Option<String>> {
        let containers = [("ab", "web"), ("abc", "ab"), ("abd", "cd"), ("cde", "twin"), ("ef", "twin")].map(
            |(id, name)| {
                let labels = [("nerdctl/name".into(), name.into())].into();
                Container { id: id.into(), labels, ..Container::default() }
            },
        );
        Ok(resolve(&containers, name)?.map(|container| container.id.clone()))
    }

    #[test]
    fn an_id_beats_a_name_and_a_name_beats_a_prefix() {
        for (name, id) in [("ab", "ab"), ("web", "ab"), ("cd", "abd"), ("c", "cde")] {
            assert_eq!(find(name).unwrap().as_deref(), Some(id));
        }
    }

    #[test]
    fn nothing_is_guessed() {
        assert_eq!(find("we").unwrap(), None);
        for (name, message) in [
            ("a", "ambiguous: it fits 3 sandboxes (ab, abc, abd)"),
            ("twin", "ambiguous: it fits 2"),
            ("", "cannot be empty"),
        ] {
            let error = find(name).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
