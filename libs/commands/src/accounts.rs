//! Reads the container's `/etc/passwd` and `/etc/group`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

const MAX_FILE_BYTES: u64 = 10 << 20;

/// A user with its groups.
#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// The texts of the two files.
pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    /// A file that cannot be read has no accounts.
    pub fn read() -> Self {
        Self { passwd: read_file("/etc/passwd"), group: read_file("/etc/group") }
    }

    /// Finds a user that is written as an image's `USER` is: a name or a UID, and optionally a colon and a group.
    pub fn find(&self, text: &str) -> Option<User> {
        let (name, group) = text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
        let mut user = self.listed_user(name).or_else(|| unlisted_user(name))?;
        if let Some(group) = group {
            user.gid = id(find_line(&self.group, group).map_or(group, |fields| fields[2]))?;
        }
        user.groups.push(user.gid);
        Some(user)
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }

    fn listed_user(&self, name: &str) -> Option<User> {
        let [name, _, uid, gid, _, home, ..] = find_line(&self.passwd, name)?[..] else { return None };
        let memberships =
            lines(&self.group).filter(|fields| fields[3].split(',').any(|member| member == name));
        let groups = memberships.filter_map(|fields| id(fields[2])).collect();
        Some(User { name: name.into(), uid: id(uid)?, gid: id(gid)?, groups, home: home.into() })
    }
}

/// A UID needs no account, and neither does root.
fn unlisted_user(name: &str) -> Option<User> {
    let uid = if name == "root" { 0 } else { id(name)? };
    Some(User { name: name.into(), uid, gid: 0, groups: Vec::new(), home: "/".into() })
}

/// The system calls that set IDs take the highest number to mean "no change".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// Returns the fields of each line that has at least four.
fn lines(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 4)
}

/// Returns the first line with this name or ID.
fn find_line<'a>(text: &'a str, name: &str) -> Option<Vec<&'a str>> {
    lines(text).find(|fields| fields[0] == name || fields[2] == name)
}

fn name_of(text: &str, id: u32) -> String {
    let id = id.to_string();
    find_line(text, &id).map_or(id, |fields| fields[0].into())
}

/// The file may be a FIFO or a link to `/dev/zero`, so the read must not block or run on.
fn read_file(path: &str) -> String {
    let mut bytes = Vec::new();
    if let Ok(file) =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    {
        let _ = File::from(file).take(MAX_FILE_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number_with_its_groups() {
        let accounts = Accounts {
            passwd: "broken\r\nann:x:7:8::/home/ann:/bin/sh\r\n".into(),
            group: "staff:x:50:bob,ann\r\nweb:x:33:\r\n".into(),
        };
        let ids = |text| accounts.find(text).map(|user| (user.uid, user.gid, user.groups));
        assert_eq!(ids("ann"), Some((7, 8, vec![50, 8])));
        assert_eq!(ids("7:web"), Some((7, 33, vec![50, 33])));
        assert_eq!(ids("1234:5"), Some((1234, 5, vec![5])));
        assert_eq!(ids("root"), Some((0, 0, vec![0])));
        assert_eq!([ids("bob"), ids("ann:none"), ids("4294967295")], [None, None, None]);
        assert_eq!([accounts.user_name(7), accounts.group_name(9)], ["ann", "9"]);
    }
}
