//! Downloads Debian 13's current cloud kernel, and checks it as apt would, on a host that has neither apt nor Debian's keys.
//!
//! Debian signs each suite's `InRelease` file. That has the checksum of the list of packages, which has the checksum of
//! each package.

use std::io::BufReader;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::kernel::version_numbers;
use super::openpgp;
use crate::system::download;

/// The package that depends on the current cloud kernel.
const META_PACKAGE: &str = "linux-image-cloud-amd64";
const PACKAGE_LIST: &str = "main/binary-amd64/Packages.xz";

struct Suite {
    archive: &'static str,
    name: &'static str,
    /// The RSA modulus of the subkey that signs the suite, as `gpg --show-keys --with-key-data` prints it.
    key: &'static str,
}

const SUITES: [Suite; 2] = [
    // The key's fingerprint is B8E5 F131 76D2 A7A7 5220 0280 78DB A3BC 47EF 2265.
    Suite { archive: "https://deb.debian.org/debian", name: "trixie", key: include_str!("keys/trixie.hex") },
    // The key's fingerprint is 89C8 7ACE A5DD 6B8E 6A70 6880 8E9F 8312 05B4 BA95.
    Suite {
        archive: "https://deb.debian.org/debian-security",
        name: "trixie-security",
        key: include_str!("keys/trixie-security.hex"),
    },
];

#[derive(Debug, PartialEq)]
struct Package {
    version: String,
    url: String,
    sha256: String,
}

/// Unpacks the newest kernel of the two suites in `root`.
pub fn unpack_kernel(root: &Path) -> Result<()> {
    let mut packages = Vec::new();
    for suite in &SUITES {
        packages.extend(find_kernel(suite.archive, &suite.package_list()?));
    }
    let newest = packages.into_iter().max_by_key(|package| version_numbers(&package.version));
    let Package { url, sha256, .. } = newest.context("Debian lists no cloud kernel")?;
    let package = download_checked(&url, &sha256)?;
    let mut members = ar::Archive::new(&package[..]);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier() == b"data.tar.xz" {
            return Ok(tar::Archive::new(&unxz(member)?[..]).unpack(root)?);
        }
    }
    bail!("{url} has no data.tar.xz")
}

impl Suite {
    fn package_list(&self) -> Result<String> {
        let directory = format!("{}/dists/{}", self.archive, self.name);
        let signed = String::from_utf8(download(&format!("{directory}/InRelease"))?)?;
        let release = openpgp::verify(&signed, self.key)
            .with_context(|| format!("cannot trust {directory}/InRelease"))?;
        let sha256 = checksum_of_list(&release, self.name, SystemTime::now())?;
        // Under this name a mirror has the list that belongs to this release, even while it is being updated.
        let list =
            download_checked(&format!("{directory}/main/binary-amd64/by-hash/SHA256/{sha256}"), sha256)?;
        Ok(String::from_utf8(unxz(&list[..])?)?)
    }
}

/// Returns the SHA-256 of the list of packages, if `release` is a current release of `suite`.
fn checksum_of_list<'a>(release: &'a str, suite: &str, now: SystemTime) -> Result<&'a str> {
    ensure!(field(release, "Codename") == Some(suite), "the mirror has sent another suite for {suite}");
    if let Some(date) = field(release, "Valid-Until") {
        let is_current = now < httpdate::parse_http_date(&date.replace("UTC", "GMT"))?;
        ensure!(is_current, "the mirror's copy of {suite} expired on {date}");
    }
    let (_, checksums) = release.split_once("\nSHA256:\n").context("the release has no SHA-256 checksums")?;
    let line = checksums.lines().find(|line| line.split_whitespace().last() == Some(PACKAGE_LIST));
    line.and_then(|line| line.split_whitespace().next()).context("the release has no list of packages")
}

fn find_kernel(archive: &str, list: &str) -> Option<Package> {
    let named = |name| list.split("\n\n").filter(move |stanza| field(stanza, "Package") == Some(name));
    let newest = |name| named(name).max_by_key(|stanza| field(stanza, "Version").map(version_numbers));
    let kernel = newest(field(newest(META_PACKAGE)?, "Depends")?.split([' ', ',']).next()?)?;
    Some(Package {
        version: field(kernel, "Version")?.into(),
        url: format!("{archive}/{}", field(kernel, "Filename")?),
        sha256: field(kernel, "SHA256")?.into(),
    })
}

fn field<'a>(stanza: &'a str, name: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

fn download_checked(url: &str, sha256: &str) -> Result<Vec<u8>> {
    let bytes = download(url)?;
    ensure!(
        hex::encode(Sha256::digest(&bytes)) == sha256,
        "{url} does not have the checksum that Debian has signed"
    );
    Ok(bytes)
}

fn unxz(compressed: impl std::io::Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    lzma_rs::xz_decompress(&mut BufReader::new(compressed), &mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expired_release_or_one_of_another_suite_is_refused() {
        let release = format!(
            "Codename: a\nValid-Until: Thu, 01 Jan 2026 00:00:00 UTC\nMD5Sum:\n 11 5 {PACKAGE_LIST}\nSHA256:\n 22 5 {PACKAGE_LIST}"
        );
        assert_eq!(checksum_of_list(&release, "a", SystemTime::UNIX_EPOCH).unwrap(), "22");
        assert!(checksum_of_list(&release, "b", SystemTime::UNIX_EPOCH).is_err());
        assert!(
            checksum_of_list(&release, "a", SystemTime::now()).unwrap_err().to_string().contains("expired")
        );
    }

    #[test]
    fn the_kernel_is_the_one_that_the_newest_meta_package_names() {
        let list = [9, 10].map(|n| {
            format!(
                "Package: {META_PACKAGE}\nVersion: 6.12.{n}-1\nDepends: linux-{n} (= 6.12.{n}-1)\n\n\
                 Package: linux-{n}\nVersion: 6.12.{n}-1\nFilename: {n}.deb\nSHA256: {n}\n\n"
            )
        });
        let expected =
            Package { version: "6.12.10-1".into(), url: "mirror/10.deb".into(), sha256: "10".into() };
        assert_eq!(find_kernel("mirror", &list.concat()), Some(expected));
    }
}
