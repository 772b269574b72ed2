//! Edits containerd's configuration. Smolder adds a drop-in of its own, and at most one import to the operator's file.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use smolder_firecracker::Version;
use smolder_node::Error;
use toml::Table;
use toml_edit::{Array, DocumentMut};

use crate::containerd_layout::{Layout, Manager, RANCHER_DROP_INS};
use crate::drop_in;
use crate::installation::{Installation, SHIM};
use crate::system::{self, HostChanges};

/// What `install` starts from on a host where containerd has no configuration file.
const NEW_MAIN_FILE: &str = "version = 3\n";

/// containerd's main configuration file, and the drop-in beside it.
pub struct ContainerdConfig {
    pub layout: Layout,
}

impl ContainerdConfig {
    /// Returns containerd's version. Fails if Smolder does not support that version.
    pub fn version(&self) -> Result<Version> {
        let printed = system::run(self.layout.command("containerd").arg("--version"))?;
        let version = Version::find_in(&printed).context("containerd --version printed no version")?;
        ensure!(
            version >= Version(2, 0, 0),
            Error::FailedPrecondition(format!(
                "containerd is version {version}, and Smolder needs 2.0 or later"
            ))
        );
        Ok(version)
    }

    /// Returns the configuration on disk as containerd would load it, with its defaults and imports.
    pub fn effective(&self) -> Result<Table> {
        let mut containerd = self.layout.command("containerd");
        let dump =
            system::run(containerd.arg("--config").arg(&self.layout.main_file).args(["config", "dump"]))?;
        dump.parse().context("cannot read `containerd config dump`")
    }

    /// Fails if containerd is too old or cannot read its configuration, or if it would never import the drop-in.
    pub fn check(&self) -> Result<()> {
        self.version()?;
        let main = self.read_main()?;
        if self.layout.manager == Manager::Rancher {
            let imports = main.as_ref().and_then(|main| main.get("imports"));
            let pattern = self.layout.main_file.with_file_name(RANCHER_DROP_INS).join("*.toml");
            ensure!(
                imports.is_some_and(|imports| imports.to_string().contains(RANCHER_DROP_INS)),
                Error::FailedPrecondition(format!(
                    "this k3s or RKE2 imports no drop-ins; upgrade it, or begin config-v3.toml.tmpl with `imports = [{pattern:?}]`"
                ))
            );
        }
        self.effective().map(drop)
    }

    /// Writes the drop-in and makes containerd import it. Returns whether anything changed.
    pub fn configure(&self, installation: &Installation, changes: &mut HostChanges) -> Result<bool> {
        let Some(path) = self.layout.drop_in() else { return Ok(false) };
        let mut main = self.read_main()?.map_or_else(|| NEW_MAIN_FILE.parse(), Ok)?;
        let schema = main.get("version").and_then(|version| version.as_integer());
        let text = drop_in::render(&self.effective_without(&path)?, schema, self.version()?, installation);
        let mut changed = changes.write(&path, text.as_bytes(), 0o644)?;

        let is_in_effect =
            || self.effective().map(|effective| drop_in::is_in_effect(&effective, &installation.config));
        if is_in_effect()? {
            return Ok(changed);
        }
        if self.layout.manager == Manager::Systemd && self.find_import(&main).is_none() {
            let imports = main.entry("imports").or_insert(Array::new().into()).as_array_mut();
            imports.context("containerd's `imports` is not a list")?.push(self.import_pattern());
            changed |= self.write_main(&main, changes)?;
        }
        ensure!(
            is_in_effect()?,
            Error::FailedPrecondition(format!(
                "a file that containerd imports later overrides {}",
                path.display()
            ))
        );
        Ok(changed)
    }

    /// Returns whether the main file has the import that [`Self::configure`] adds.
    pub fn has_import(&self) -> Result<bool> {
        Ok(self.read_main()?.is_some_and(|main| self.find_import(&main).is_some()))
    }

    /// Undoes [`Self::configure`]. Returns whether there was a drop-in.
    pub fn unconfigure(&self, changes: &mut HostChanges) -> Result<bool> {
        let Some(path) = self.layout.drop_in() else { return Ok(false) };
        if let Some(mut main) = self.read_main()?
            && let Some(index) = self.find_import(&main)
            && let Some(imports) = main["imports"].as_array_mut()
        {
            imports.remove(index);
            if imports.is_empty() {
                main.remove("imports");
            }
            if main.to_string() == NEW_MAIN_FILE {
                changes.remove(&self.layout.main_file)?;
            } else {
                self.write_main(&main, changes)?;
            }
        }
        let removed = changes.remove(&path)?;
        // The directory is removed only if it is empty.
        let _ = fs::remove_dir(path.with_file_name(""));
        Ok(removed)
    }

    /// Returns the directory that containerd itself adds to its PATH, and in which it therefore finds a shim.
    pub fn opt_bin_dir(&self) -> Result<Option<PathBuf>> {
        Ok(drop_in::opt_dir(&self.effective()?).map(|opt| Path::new(opt).join("bin")))
    }

    /// Removes the link to the shim from [`Self::opt_bin_dir`], if there is one.
    pub fn remove_shim_link(&self, changes: &mut HostChanges) -> Result<()> {
        let Ok(Some(directory)) = self.opt_bin_dir() else { return Ok(()) };
        changes.link(&directory.join(SHIM), None).map(drop)
    }

    /// Returns the operator's own configuration, by taking any earlier drop-in away for a moment.
    fn effective_without(&self, drop_in: &Path) -> Result<Table> {
        let Ok(earlier) = fs::read(drop_in) else { return self.effective() };
        fs::remove_file(drop_in)?;
        let effective = self.effective();
        system::replace_file(drop_in, &earlier, 0o644)?;
        effective
    }

    /// Returns the import of the drop-in. It is a pattern, because containerd fails to start if a plain name is missing.
    fn import_pattern(&self) -> String {
        self.layout.main_file.with_file_name("conf.d/smolder*.toml").display().to_string()
    }

    fn find_import(&self, main: &DocumentMut) -> Option<usize> {
        main.get("imports")?
            .as_array()?
            .iter()
            .position(|import| import.as_str() == Some(&self.import_pattern()))
    }

    fn read_main(&self) -> Result<Option<DocumentMut>> {
        let context = || format!("cannot read {}", self.layout.main_file.display());
        match fs::read_to_string(&self.layout.main_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.with_context(context)?.parse().map(Some).with_context(context),
        }
    }

    /// Writes the main file, keeping its mode. If it is a symbolic link, the link's target is replaced.
    fn write_main(&self, document: &DocumentMut, changes: &mut HostChanges) -> Result<bool> {
        let path = self.layout.main_file.canonicalize().unwrap_or_else(|_| self.layout.main_file.clone());
        let mode = path.metadata().map_or(0o644, |metadata| metadata.permissions().mode());
        changes.write(&path, document.to_string().as_bytes(), mode)
    }
}
