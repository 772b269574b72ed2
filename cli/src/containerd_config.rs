//! Edits containerd's configuration. Smolder adds a drop-in of its own, and at most one import to the operator's file.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use smolder_config::Config;
use smolder_firecracker::Version;
use smolder_node::Error;
use toml::Table;
use toml_edit::{Array, DocumentMut};

use crate::drop_in;
use crate::system::{self, HostChanges};

/// What `install` starts from on a host where containerd has no configuration file.
const NEW_MAIN_FILE: &str = "version = 3\n";

/// containerd's main configuration file, and the drop-in beside it.
pub struct ContainerdConfig {
    main_path: PathBuf,
}

/// Returns the version of the installed containerd. Fails if Smolder does not support that version.
pub fn containerd_version() -> Result<Version> {
    let printed = system::run(Command::new("containerd").arg("--version"))?;
    let version = Version::find_in(&printed).context("containerd --version printed no version")?;
    ensure!(
        version >= Version(2, 0, 0),
        Error::FailedPrecondition(format!("containerd is version {version}, and Smolder needs 2.0 or later"))
    );
    Ok(version)
}

impl ContainerdConfig {
    pub fn new(main_path: PathBuf) -> Self {
        Self { main_path: std::path::absolute(&main_path).unwrap_or(main_path) }
    }

    /// Returns the configuration on disk as containerd would load it, with its defaults and imports.
    pub fn effective(&self) -> Result<Table> {
        let dump = system::run(
            Command::new("containerd").arg("--config").arg(&self.main_path).args(["config", "dump"]),
        )?;
        dump.parse().context("cannot read `containerd config dump`")
    }

    /// Writes the drop-in and makes containerd import it. Returns whether anything changed.
    pub fn configure(&self, config: &Config, changes: &mut HostChanges) -> Result<bool> {
        let version = containerd_version()?;
        let mut main = self.read_main()?.map_or_else(|| NEW_MAIN_FILE.parse(), Ok)?;
        let schema = main.get("version").and_then(|version| version.as_integer());
        let text = drop_in::render(&self.effective_without_drop_in()?, schema, version, config);
        let mut changed = changes.write(&self.drop_in_path(), text.as_bytes(), 0o644)?;

        if !drop_in::is_in_effect(&self.effective()?, config) {
            let imports = main.entry("imports").or_insert(Array::new().into()).as_array_mut();
            let imports = imports.context("containerd's `imports` is not a list")?;
            if self.find_import(imports).is_none() {
                imports.push(self.import_pattern());
            }
            changed |= self.write_main(&main, changes)?;
        }
        ensure!(
            drop_in::is_in_effect(&self.effective()?, config),
            Error::FailedPrecondition(format!(
                "a file that containerd imports later overrides {}",
                self.drop_in_path().display()
            ))
        );
        Ok(changed)
    }

    /// Undoes [`Self::configure`]. Returns whether there was a drop-in.
    pub fn unconfigure(&self, changes: &mut HostChanges) -> Result<bool> {
        if let Some(mut main) = self.read_main()?
            && let Some(imports) = main.get_mut("imports").and_then(|imports| imports.as_array_mut())
            && let Some(index) = self.find_import(imports)
        {
            imports.remove(index);
            if imports.is_empty() {
                main.remove("imports");
            }
            if main.to_string() == NEW_MAIN_FILE {
                changes.remove(&self.main_path)?;
            } else {
                self.write_main(&main, changes)?;
            }
        }
        let removed = changes.remove(&self.drop_in_path())?;
        // The directory is removed only if it is empty.
        let _ = fs::remove_dir(self.main_path.with_file_name("conf.d"));
        Ok(removed)
    }

    /// Returns the operator's own configuration, by taking any earlier drop-in away for a moment.
    fn effective_without_drop_in(&self) -> Result<Table> {
        let path = self.drop_in_path();
        let Ok(earlier) = fs::read(&path) else { return self.effective() };
        fs::remove_file(&path)?;
        let effective = self.effective();
        system::replace_file(&path, &earlier, 0o644)?;
        effective
    }

    fn drop_in_path(&self) -> PathBuf {
        self.main_path.with_file_name("conf.d/smolder.toml")
    }

    /// Returns the import of the drop-in. It is a pattern, because containerd fails to start if a plain name is missing.
    fn import_pattern(&self) -> String {
        self.main_path.with_file_name("conf.d/smolder*.toml").display().to_string()
    }

    fn find_import(&self, imports: &Array) -> Option<usize> {
        imports.iter().position(|import| import.as_str() == Some(&self.import_pattern()))
    }

    fn read_main(&self) -> Result<Option<DocumentMut>> {
        let context = || format!("cannot read {}", self.main_path.display());
        match fs::read_to_string(&self.main_path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.with_context(context)?.parse().map(Some).with_context(context),
        }
    }

    /// Writes the main file, keeping its mode. If it is a symbolic link, the link's target is replaced.
    fn write_main(&self, document: &DocumentMut, changes: &mut HostChanges) -> Result<bool> {
        let path = self.main_path.canonicalize().unwrap_or_else(|_| self.main_path.clone());
        let mode = path.metadata().map_or(0o644, |metadata| metadata.permissions().mode());
        changes.write(&path, document.to_string().as_bytes(), mode)
    }
}
