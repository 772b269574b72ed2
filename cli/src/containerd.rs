//! containerd's configuration: a drop-in of Smolder's own, and one line in the operator's file.
//!
//! containerd merges a drop-in's tables but replaces its lists. Smolder has to add to two lists, so
//! the drop-in repeats what the operator has in them, as `containerd config dump` gives it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use smolder_config::Config;
use smolder_config::names::RUNTIME;
use smolder_firecracker::Version;
use toml::{Table, Value, toml};
use toml_edit::{Array, DocumentMut};

use crate::system::{self, Changes};

const DIFF: &str = "io.containerd.service.v1.diff-service";
const TRANSFER: &str = "io.containerd.transfer.v1.local";
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";
const DIFFER: &str = "smolder-diff";
/// What `install` starts from on a host that has no configuration file.
const NEW_FILE: &str = "version = 3\n";

pub struct Containerd {
    config: PathBuf,
}

fn list(effective: &Table, plugin: &str, key: &str) -> Vec<Value> {
    let found = || effective.get("plugins")?.get(plugin)?.get(key)?.as_array().cloned();
    found().unwrap_or_default()
}

fn text<'a>(entry: &'a Value, key: &str) -> &'a str {
    entry.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// The drop-in for a containerd whose configuration, without it, is `operator`.
fn drop_in(operator: &Table, schema: Option<i64>, containerd: Version, config: &Config) -> String {
    let mut differs = list(operator, DIFF, "default");
    differs.retain(|name| name.as_str() != Some(DIFFER));
    differs.insert(0, DIFFER.into());

    let mut unpackers = list(operator, TRANSFER, "unpack_config");
    // Any entry replaces containerd's built-in ones, which the dump does not show.
    if unpackers.is_empty() {
        unpackers
            .push(toml! { platform = "linux/amd64" snapshotter = "overlayfs" differ = "walking" }.into());
        if containerd >= Version(2, 3, 0) {
            let erofs = toml! { platform = "linux(+erofs)/amd64" snapshotter = "erofs" differ = "erofs" optional = true };
            unpackers.push(erofs.into());
        }
    }
    unpackers.retain(|entry| text(entry, "snapshotter") != "smolder");
    unpackers.push(toml! { platform = "linux/amd64" snapshotter = "smolder" differ = DIFFER }.into());

    let (socket, root) = (config.socket().display().to_string(), config.root.display().to_string());
    let mut drop_in = toml! {
        [proxy_plugins.smolder]
        type = "snapshot"
        address = (socket.clone())
        exports = { root = root }

        // An unpack entry that names no differ takes any that is for its platform, so this one is for none.
        [proxy_plugins.smolder-diff]
        type = "diff"
        address = socket
        platform = "linux/smolder"

        [plugins."io.containerd.service.v1.diff-service"]
        default = differs

        [plugins."io.containerd.transfer.v1.local"]
        unpack_config = unpackers

        // CRI reads a snapshotter's `root` export only for the default snapshotter and for those named here.
        // Without the path, kubelet's statistics fail for the whole node, which stops its eviction manager.
        // The entry applies to the `smolder` handler alone. Version 2 of the schema accepts this table too.
        [plugins."io.containerd.cri.v1.images".runtime_platforms.smolder]
        platform = "linux/amd64"
        snapshotter = "smolder"
    };
    // The `smolder` handler, for a RuntimeClass. A privileged container gets the guest's devices.
    let handler = toml! {
        [containerd.runtimes.smolder]
        runtime_type = RUNTIME
        snapshotter = "smolder"
        pod_annotations = ["smolder.*"]
        privileged_without_host_devices = true
        privileged_without_host_devices_all_devices_allowed = true
    };
    let cri = if schema >= Some(3) { "io.containerd.cri.v1.runtime" } else { "io.containerd.grpc.v1.cri" };
    drop_in["plugins"].as_table_mut().expect("it is above").insert(cri.into(), handler.into());
    // containerd refuses a drop-in of a later version than the file that imports it.
    drop_in.extend(schema.map(|version| ("version".to_owned(), version.into())));
    format!(
        "# Written by `smolder install`. The two lists repeat yours, which they replace: after you change\n\
         # the diff service's `default` or any `unpack_config`, run `smolder install` again.\n{drop_in}"
    )
}

impl Containerd {
    pub fn new(config: PathBuf) -> Self {
        Self { config: std::path::absolute(&config).unwrap_or(config) }
    }

    pub fn version() -> Result<Version> {
        let printed = system::output(Command::new("containerd").arg("--version"))?;
        let version = Version::find_in(&printed).context("containerd --version printed no version")?;
        ensure!(
            version >= Version(2, 0, 0),
            "containerd is version {version}, and Smolder needs 2.0 or later"
        );
        Ok(version)
    }

    fn drop_in_path(&self) -> PathBuf {
        self.config.with_file_name("conf.d/smolder.toml")
    }

    /// A pattern, because containerd would not start if a plain name were missing.
    fn import(&self) -> String {
        self.config.with_file_name("conf.d/smolder*.toml").display().to_string()
    }

    fn effective(&self) -> Result<Table> {
        let dump = system::output(
            Command::new("containerd").arg("--config").arg(&self.config).args(["config", "dump"]),
        );
        dump?.parse().context("cannot read `containerd config dump`")
    }

    /// Whether the configuration on disk sends Smolder's snapshots and layers to its socket.
    pub fn is_configured(&self, config: &Config) -> Result<bool> {
        let effective = self.effective()?;
        let address = |name| Some(text(effective.get("proxy_plugins")?.get(name)?, "address"));
        Ok(["smolder", DIFFER].iter().all(|name| address(name).map(Path::new) == Some(&config.socket()))
            && list(&effective, DIFF, "default").first().and_then(Value::as_str) == Some(DIFFER)
            && list(&effective, TRANSFER, "unpack_config")
                .iter()
                .any(|entry| text(entry, "differ") == DIFFER))
    }

    /// Whether the configuration on disk lets CRI tell kubelet where Smolder's snapshots are stored.
    pub fn reports_image_filesystem(&self) -> Result<bool> {
        let effective = self.effective()?;
        let root = || effective.get("proxy_plugins")?.get("smolder")?.get("exports")?.get("root");
        let platforms = || effective.get("plugins")?.get(CRI_IMAGES)?.get("runtime_platforms")?.as_table();
        let names_smolder =
            |platforms: &Table| platforms.values().any(|entry| text(entry, "snapshotter") == "smolder");
        // A containerd that was built without CRI serves no kubelet.
        let has_cri = effective.get("plugins").is_some_and(|plugins| plugins.get(CRI_IMAGES).is_some());
        Ok(!has_cri || (root().is_some() && platforms().is_some_and(names_smolder)))
    }

    fn read_main(&self) -> Result<Option<DocumentMut>> {
        let context = || format!("cannot read {}", self.config.display());
        match fs::read_to_string(&self.config) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.with_context(context)?.parse().map(Some).with_context(context),
        }
    }

    /// Keeps the file's mode, and writes through a symbolic link.
    fn write_main(&self, document: &DocumentMut, changes: &mut Changes) -> Result<bool> {
        let path = self.config.canonicalize().unwrap_or_else(|_| self.config.clone());
        let mode = path.metadata().map_or(0o644, |metadata| metadata.permissions().mode());
        changes.write(&path, document.to_string().as_bytes(), mode)
    }

    /// Returns whether anything changed.
    pub fn configure(&self, config: &Config, changes: &mut Changes) -> Result<bool> {
        let (version, path) = (Self::version()?, self.drop_in_path());
        let mut main = self.read_main()?.map_or_else(|| NEW_FILE.parse(), Ok)?;
        let schema = main.get("version").and_then(|version| version.as_integer());

        let previous = fs::read(&path).ok();
        previous.as_ref().map(|_| fs::remove_file(&path)).transpose()?;
        let operator = self.effective();
        previous.map(|bytes| system::replace(&path, &bytes, 0o644)).transpose()?;
        let mut changed =
            changes.write(&path, drop_in(&operator?, schema, version, config).as_bytes(), 0o644)?;

        if !self.is_configured(config)? {
            let imports = main.entry("imports").or_insert(Array::new().into()).as_array_mut();
            let imports = imports.context("containerd's `imports` is not a list")?;
            if imports.iter().all(|import| import.as_str() != Some(&self.import())) {
                imports.push(self.import());
            }
            changed |= self.write_main(&main, changes)?;
        }
        ensure!(
            self.is_configured(config)?,
            "a file that containerd imports later overrides {}",
            path.display()
        );
        Ok(changed)
    }

    /// Returns whether anything changed.
    pub fn unconfigure(&self, changes: &mut Changes) -> Result<bool> {
        if let Some(mut main) = self.read_main()?
            && let Some(imports) = main.get_mut("imports").and_then(|imports| imports.as_array_mut())
            && let Some(ours) = { imports.iter().position(|import| import.as_str() == Some(&self.import())) }
        {
            imports.remove(ours);
            if imports.is_empty() {
                main.remove("imports");
            }
            if main.to_string() == NEW_FILE {
                changes.remove(&self.config)?;
            } else {
                self.write_main(&main, changes)?;
            }
        }
        let removed = changes.remove(&self.drop_in_path())?;
        // Goes only if it is empty.
        let _ = fs::remove_dir(self.config.with_file_name("conf.d"));
        Ok(removed)
    }
}
