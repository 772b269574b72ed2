//! Gets credentials from another program, in the format that the AWS tools define for a profile's `credential_process`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use tokio::process::Command;
use tokio::sync::Mutex;

/// With one of these keys, a profile gets its credentials from a service of Amazon's. The AWS CLI asks that service for Smolder.
const KEYS_FOR_CLI: [&str; 3] = ["role_arn", "sso_session", "sso_start_url"];
/// The CLI gets Smolder's environment, so it picks the same profile.
const CLI_COMMAND: &str = "aws configure export-credentials --format process";
/// Credentials are renewed this long before they expire, or halfway through their life if that is later.
const RENEWAL_MARGIN: TimeDelta = TimeDelta::minutes(5);
/// If a renewal fails when the old credentials have less than this time left, the request fails. The user then sees why the renewal
/// failed, instead of an error about expired credentials.
const EXPIRY_MARGIN: TimeDelta = TimeDelta::seconds(30);

/// A command that prints credentials, and the last ones that it has printed.
pub struct CredentialProcess {
    command: String,
    env: BTreeMap<String, String>,
    timeout: Duration,
    /// The lock is held while the command runs, so that requests which are made together run it only once.
    current: Mutex<Option<Current>>,
}

struct Current {
    credential: Arc<AwsCredential>,
    /// This is `None` if the credentials never expire.
    lifetime: Option<Lifetime>,
}

#[derive(Clone, Copy)]
struct Lifetime {
    renew_at: DateTime<Utc>,
    expires_at: DateTime<Utc>,
}

impl Lifetime {
    fn until(expires_at: DateTime<Utc>) -> Self {
        Self { renew_at: expires_at - RENEWAL_MARGIN.min((expires_at - Utc::now()) / 2), expires_at }
    }

    fn is_usable(self) -> bool {
        Utc::now() + EXPIRY_MARGIN < self.expires_at
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Output {
    version: u32,
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<DateTime<Utc>>,
}

impl CredentialProcess {
    /// Returns the process that gives the credentials, if one is needed. As in the AWS tools, a profile's role or SSO wins over an access
    /// key, which wins over `credential_process`, which wins over the container's role.
    pub fn for_profile(
        profile: &BTreeMap<String, String>,
        env: &BTreeMap<String, String>,
        timeout: Duration,
    ) -> Option<Self> {
        let has_key = profile.contains_key("aws_access_key_id")
            || ["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"]
                .iter()
                .any(|&name| env.contains_key(name));
        // The S3 client can ask this kind of endpoint only with a token that is in a file.
        let container_needs_cli = env.contains_key("AWS_CONTAINER_CREDENTIALS_FULL_URI")
            && !env.contains_key("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
        let command = if KEYS_FOR_CLI.iter().any(|&key| profile.contains_key(key)) {
            CLI_COMMAND.into()
        } else if has_key {
            return None;
        } else {
            profile.get("credential_process").cloned().or(container_needs_cli.then(|| CLI_COMMAND.into()))?
        };
        Some(Self { command, env: env.clone(), timeout, current: Mutex::default() })
    }

    async fn run(&self, timeout: Duration) -> Result<Current, String> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &self.command]).env_clear().envs(&self.env).stdin(Stdio::null()).kill_on_drop(true);
        // The command's stderr may contain a secret, and Smolder's errors can reach a pod's events. So its stderr is shown only on a terminal.
        let stderr = if io::stderr().is_terminal() { Stdio::inherit() } else { Stdio::null() };
        let child = shell.stdout(Stdio::piped()).stderr(stderr).spawn().map_err(|error| error.to_string())?;
        let finished = tokio::time::timeout(timeout, child.wait_with_output()).await;
        let finished = finished
            .map_err(|_| format!("it has not finished within {timeout:?}; remote.timeout sets this limit"))?
            .map_err(|error| error.to_string())?;
        if !finished.status.success() {
            return Err(format!(
                "it has failed ({}); to see its messages, run `smolder log --remote` in a terminal on this host",
                finished.status
            ));
        }
        // The parser's message is left out, because it may quote a secret.
        let output =
            serde_json::from_slice::<Output>(&finished.stdout).ok().filter(|output| output.version == 1);
        let output =
            output.ok_or("it has not printed JSON with Version 1, AccessKeyId and SecretAccessKey")?;
        if let Some(expiration) = output.expiration.filter(|expiration| *expiration <= Utc::now()) {
            return Err(format!("its credentials expired at {expiration}"));
        }
        Ok(Current {
            credential: Arc::new(AwsCredential {
                key_id: output.access_key_id,
                secret_key: output.secret_access_key,
                token: output.session_token.filter(|token| !token.is_empty()),
            }),
            lifetime: output.expiration.map(Lifetime::until),
        })
    }

    fn describe(&self) -> &'static str {
        // The text of a profile's command may have a secret in it.
        if self.command == CLI_COMMAND {
            "version 2 of the AWS CLI"
        } else {
            "the profile's credential_process"
        }
    }
}

/// This shows neither the credentials nor the environment.
impl std::fmt::Debug for CredentialProcess {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.describe())
    }
}

#[async_trait::async_trait]
impl CredentialProvider for CredentialProcess {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if let Some(valid) = current.as_ref()
            && valid.lifetime.is_none_or(|lifetime| Utc::now() < lifetime.renew_at)
        {
            return Ok(Arc::clone(&valid.credential));
        }
        // Requests wait for the renewal. If the old credentials are still usable, give up early, so that the requests have time to finish with them.
        let has_fallback = current.as_ref().and_then(|old| old.lifetime).is_some_and(Lifetime::is_usable);
        let timeout = if has_fallback { self.timeout / 4 } else { self.timeout };
        match (self.run(timeout).await, &mut *current) {
            (Ok(renewed), current) => Ok(Arc::clone(&current.insert(renewed).credential)),
            // Keep using the old credentials, and try again when half of their remaining time has passed.
            (Err(_), Some(Current { credential, lifetime: Some(lifetime) })) if lifetime.is_usable() => {
                *lifetime = Lifetime::until(lifetime.expires_at);
                Ok(Arc::clone(credential))
            }
            (Err(cause), _) => Err(object_store::Error::Generic {
                store: "S3",
                source: format!("cannot get credentials from {}: {cause}", self.describe()).into(),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(profile: &[(&str, &str)]) -> Option<CredentialProcess> {
        let profile = profile.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        CredentialProcess::for_profile(
            &profile,
            &[("PATH".into(), "/usr/bin:/bin".into())].into(),
            Duration::from_secs(5),
        )
    }

    #[test]
    fn a_role_wins_over_a_key_and_a_key_over_a_process() {
        let command = |profile: &[_]| process(profile).map(|process| process.command);
        assert_eq!(command(&[("role_arn", "r"), ("aws_access_key_id", "k")]).unwrap(), CLI_COMMAND);
        assert_eq!(command(&[("sso_session", "s"), ("credential_process", "p")]).unwrap(), CLI_COMMAND);
        assert_eq!(command(&[("credential_process", "p")]).unwrap(), "p");
        assert_eq!(command(&[("credential_process", "p"), ("aws_access_key_id", "k")]), None);
    }

    #[tokio::test]
    async fn credentials_are_kept_until_they_are_due_for_renewal() {
        let command = r#"echo "{\"Version\": 1, \"AccessKeyId\": \"$$\", \"SecretAccessKey\": \"s\",
            \"Expiration\": \"$(TZ=UTC-2 date -Iseconds -d '1 hour')\"}""#;
        let process = process(&[("credential_process", command)]).unwrap();
        let first = process.get_credential().await.unwrap();
        assert_eq!(process.get_credential().await.unwrap().key_id, first.key_id);

        let lifetime = make_due(&process, TimeDelta::minutes(5)).await;
        assert!((45..=55).contains(&(lifetime.renew_at - Utc::now()).num_minutes()));
        assert_ne!(process.get_credential().await.unwrap().key_id, first.key_id);
    }

    #[tokio::test]
    async fn credentials_that_cannot_be_renewed_are_used_until_shortly_before_they_expire() {
        let command = r#"echo '{"Version": 1, "AccessKeyId": "k", "SecretAccessKey": "s", "Expiration": "2999-01-01T00:00:00Z"}'"#;
        let mut process = process(&[("credential_process", command)]).unwrap();
        process.get_credential().await.unwrap();
        process.command = "false".into();

        make_due(&process, TimeDelta::minutes(5)).await;
        assert_eq!(process.get_credential().await.unwrap().key_id, "k");
        let postponed = make_due(&process, EXPIRY_MARGIN / 2).await;
        assert!(Utc::now() < postponed.renew_at && postponed.renew_at < postponed.expires_at);
        assert!(process.get_credential().await.is_err());
    }

    /// Makes the credentials due for renewal now, and makes them expire after `left`. Returns their previous lifetime.
    async fn make_due(process: &CredentialProcess, left: TimeDelta) -> Lifetime {
        let due = Lifetime { renew_at: Utc::now(), expires_at: Utc::now() + left };
        process.current.lock().await.as_mut().unwrap().lifetime.replace(due).unwrap()
    }

    #[tokio::test]
    async fn a_failure_names_its_cause_and_no_secret() {
        let expired = r#"echo '{"Version": 1, "AccessKeyId": "k", "SecretAccessKey": "hidden", "Expiration": "2020-01-01T00:00:00Z"}'"#;
        for (command, words) in [
            ("echo hidden; echo hidden >&2; exit 3", "exit status: 3"),
            (r#"echo '{"Version": "hidden"}'"#, "has not printed JSON"),
            (expired, "expired at 2020"),
        ] {
            let process = process(&[("credential_process", command)]).unwrap();
            let message = process.get_credential().await.unwrap_err().to_string();
            assert!(message.contains(words) && !message.contains("hidden"), "{message}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_that_hangs_is_given_up() {
        let process = process(&[("credential_process", "exec sleep 1000")]).unwrap();
        assert!(
            process.get_credential().await.unwrap_err().to_string().contains("within 5s; remote.timeout")
        );
    }
}
