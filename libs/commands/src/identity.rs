//! Decides as which user, and in which directory, a request is carried out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use smolder_proto::DEFAULT_USER_VARIABLE;

use crate::accounts::{Accounts, User};
use crate::failure::{Result, failure};

/// The account that E2B's images have, and that programs for E2B name.
const E2B_USER: &str = "user";

/// What the container's spec gives to every request.
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub working_dir: PathBuf,
}

/// The user of one request.
pub struct Identity {
    pub accounts: Accounts,
    pub user: User,
    /// Where commands start, and where relative paths begin.
    dir: PathBuf,
}

impl Identity {
    /// Finds the user that a request names. The default is the image's `USER`, then the account `user`, then the server's own.
    /// A request for `user` gets the default if that account is missing.
    pub fn new(name: &str, defaults: &Defaults) -> Result<Self> {
        let accounts = Accounts::read();
        let own_uid = rustix::process::geteuid();
        let has_e2b_user = own_uid.is_root() && accounts.find(E2B_USER).is_some();
        let is_default = name.is_empty() || (name == E2B_USER && !has_e2b_user);
        let name = match defaults.env.get(DEFAULT_USER_VARIABLE) {
            _ if !is_default => name.into(),
            Some(of_image) => of_image.clone(),
            None if has_e2b_user => E2B_USER.into(),
            None => own_uid.as_raw().to_string(),
        };
        let user = accounts.find(&name);
        let user =
            user.ok_or_else(|| failure(Errno::INVAL, format_args!("the sandbox has no user {name:?}")))?;
        let starts_at_home = defaults.working_dir == Path::new("/") && user.home.is_dir();
        let dir = if starts_at_home { &user.home } else { &defaults.working_dir }.clone();
        Ok(Self { accounts, user, dir })
    }

    /// Makes a path absolute. A first component of `~` is the user's home directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.user.home.join(rest),
            Err(_) => self.dir.join(path),
        };
        path.components().collect()
    }
}
