//! Makes the client of an S3 bucket, with the settings and the credentials that the AWS tools would use.
//!
//! The environment comes first, then the profile in `~/.aws`, and then the role of the container or of the instance.
//!
//! The repository relies on these parts of Amazon's documented API:
//!
//! | Subject | What S3 does | What follows |
//! |---|---|---|
//! | Conditional writes | A PUT whose `If-None-Match` or `If-Match` does not hold gets 412. One that races with another write can get 409 | The client repeats a 409. After a 412, the caller reads the object again |
//! | Paging | A listing has at most 1000 keys in each reply | The client follows the continuation token |
//! | Retries | A busy prefix answers 503 | The client repeats the request with a growing delay, until `remote.timeout` |
//! | Signatures | A request whose time is more than 15 minutes from the server's gets 403 | A stalled collection's lock can be [removed in the end](crate::deadline) |
//! | Part sizes | One PUT takes up to 5 GB | No object is much larger than 4 MiB, so there are no multipart uploads |

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use configparser::ini::Ini;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path;
use object_store::{ClientConfigKey, RetryConfig};
use smolder_config::RemoteConfig;

use crate::credential_process::CredentialProcess;
use crate::deadline;
use crate::error::Error;

type Variables = BTreeMap<String, String>;

/// A request with all its retries must end well within the lifetime of a lock.
const MAX_TIMEOUT: Duration = Duration::from_secs(90);
/// The timeout has room for this many attempts that get no answer.
const ATTEMPTS_PER_TIMEOUT: u32 = 3;
const MAX_RETRIES: usize = 100;

/// Returns the client, and the prefix that the configured URL names.
pub fn open(config: &RemoteConfig, env: &Variables) -> Result<(AmazonS3, Path), Error> {
    let (bucket, prefix) = parse_url(&config.url)?;
    let mut builder = settings(env, config.timeout.0)?.with_bucket_name(bucket);
    if let Some(endpoint) = &config.endpoint {
        builder = builder.with_config(Setting::S3Endpoint, endpoint);
    }
    let timeout = config.timeout.0;
    if timeout.is_zero() || timeout > MAX_TIMEOUT {
        return Err(Error::Settings("remote.timeout must be more than 0 and at most 90s".into()));
    }
    let builder = builder
        // Only an endpoint that the operator has written with `http://` is reached without TLS.
        .with_allow_http(true)
        .with_http_connector(deadline::Connector)
        .with_config(
            Setting::Client(ClientConfigKey::Timeout),
            format!("{}ms", (timeout / ATTEMPTS_PER_TIMEOUT).as_millis()),
        )
        .with_retry(RetryConfig {
            retry_timeout: timeout,
            max_retries: MAX_RETRIES,
            ..RetryConfig::default()
        });
    #[expect(deprecated, reason = "aws-lc-rs adds post-quantum key exchange, and a large C library")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok((builder.build()?, prefix))
}

fn parse_url(url: &str) -> Result<(&str, Path), Error> {
    let refusal =
        || Error::Settings(format!("remote.url is {url:?}, and must be s3://BUCKET or s3://BUCKET/PREFIX"));
    let (_, rest) = url
        .trim()
        .split_once("://")
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"))
        .ok_or_else(refusal)?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket.is_empty()
        || !bucket.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
    {
        return Err(refusal());
    }
    Ok((bucket, Path::parse(prefix).map_err(|_| refusal())?))
}

fn settings(env: &Variables, timeout: Duration) -> Result<AmazonS3Builder, Error> {
    let mut env = env.clone();
    env.retain(|_, value| !value.is_empty());
    // Without this check, the client would pass over the token and take the instance's role.
    if env.contains_key("AWS_WEB_IDENTITY_TOKEN_FILE") && !env.contains_key("AWS_ROLE_ARN") {
        return Err(Error::Settings(
            "AWS_WEB_IDENTITY_TOKEN_FILE is set, and needs AWS_ROLE_ARN with it".into(),
        ));
    }
    let mut profile = read_profile(&env)?;
    if env.contains_key("AWS_ACCESS_KEY_ID") || env.contains_key("AWS_WEB_IDENTITY_TOKEN_FILE") {
        profile.retain(|key, _| key == "region" || key == "endpoint_url");
    }
    let process = CredentialProcess::for_profile(&profile, &env, timeout);
    if let Some(region) = env.get("AWS_DEFAULT_REGION") {
        profile.insert("region".into(), region.clone());
    }
    if let Some(endpoint) = env.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        profile.insert("metadata_endpoint".into(), endpoint.trim_end_matches('/').into());
    }
    let from_env = env.into_iter().filter(|(name, _)| name.starts_with("AWS_"));
    let known = profile
        .into_iter()
        .chain(from_env)
        .filter_map(|(key, value)| Some((key.to_lowercase().parse().ok()?, value)));
    let builder = known.fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value));
    Ok(match process {
        Some(process) => builder.with_credentials(Arc::new(process)),
        None => builder,
    })
}

/// Returns the keys of the chosen profile. Those in the file of credentials win over those in the configuration.
fn read_profile(env: &Variables) -> Result<Variables, Error> {
    let name = env.get("AWS_PROFILE").map_or("default", String::as_str);
    let in_config = format!("profile {name}");
    let sections = [
        ("AWS_CONFIG_FILE", "config", if name == "default" { name } else { &in_config }),
        ("AWS_CONFIG_FILE", "config", &in_config),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ];
    let mut profile = Variables::new();
    for (variable, file, section) in sections {
        let home = env.get("HOME").map_or("/root", String::as_str);
        let path = env.get(variable).cloned().unwrap_or_else(|| format!("{home}/.aws/{file}"));
        let refusal = |cause: String| Error::Settings(format!("cannot read {path}: {cause}"));
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            read => read.map_err(|error| refusal(error.to_string()))?,
        };
        let mut ini = Ini::new_cs();
        ini.set_inline_comment_symbols(Some(&[]));
        let mut sections = ini.read(text.trim_start_matches('\u{feff}').into()).map_err(refusal)?;
        let keys = sections.remove(section).into_iter().flatten();
        profile.extend(keys.filter_map(|(key, value)| Some((key.to_lowercase(), value?))));
    }
    if profile.is_empty() && name != "default" {
        return Err(Error::Settings(format!("there is no AWS profile {name:?}")));
    }
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_wins_over_the_profile() {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir(home.path().join(".aws")).unwrap();
        let credentials = "\u{feff}[default]\r\nAWS_Access_Key_Id = a\r\naws_session_token=t;#=\r\n[Work]\r\naws_access_key_id=b\r\n";
        std::fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
        let config = "# A comment.\n[profile Work]\nregion = r\n";
        std::fs::write(home.path().join(".aws/config"), config).unwrap();
        let chosen = |pairs: &[(&str, &str)]| {
            let env = pairs.iter().copied().chain([("HOME", home.path().to_str().unwrap())]);
            let builder =
                settings(&env.map(|(name, value)| (name.into(), value.into())).collect(), MAX_TIMEOUT)?;
            let value = |key| builder.get_config_value(&key).unwrap_or_default();
            Ok::<_, Error>([Setting::AccessKeyId, Setting::Token, Setting::Region].map(value))
        };
        assert_eq!(chosen(&[("AWS_ACCESS_KEY_ID", "")]).unwrap(), ["a", "t;#=", ""]);
        assert_eq!(chosen(&[("AWS_PROFILE", "Work")]).unwrap(), ["b", "", "r"]);
        assert_eq!(chosen(&[("AWS_PROFILE", "Work"), ("AWS_DEFAULT_REGION", "d")]).unwrap(), ["b", "", "d"]);
        assert_eq!(chosen(&[("AWS_ACCESS_KEY_ID", "e"), ("AWS_REGION", "f")]).unwrap(), ["e", "", "f"]);
        let with_instance = Variables::from(
            [("HOME", "/nonexistent"), ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://[::1]/")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        assert_eq!(
            settings(&with_instance, MAX_TIMEOUT)
                .unwrap()
                .get_config_value(&Setting::MetadataEndpoint)
                .unwrap(),
            "http://[::1]"
        );
        assert!(chosen(&[("AWS_PROFILE", "none")]).unwrap_err().to_string().contains("no AWS profile"));
    }

    #[test]
    fn a_url_names_a_bucket_and_a_prefix() {
        for (url, prefix) in [("s3://b", ""), ("S3://b/", ""), (" s3://b/p/q/ ", "p/q")] {
            assert_eq!(parse_url(url).unwrap(), ("b", prefix.into()));
        }
        for url in ["b", "https://b", "s3://", "s3:///p", "s3://b?x", "s3://b/../p"] {
            assert!(parse_url(url).is_err(), "{url}");
        }
    }
}
