//! Obtains the guest's kernel from a distribution's package: the ELF image, and its modules.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{debian, modules_disk};

const REQUIRED_MODULES: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "virtio_net", "fuse", "vmw_vsock_virtio_transport", "erofs", "overlay"];
/// Modules that are loaded at boot if the kernel has them, so that even a guest with no room for the modules' disk has
/// them. `bridge` and `veth` let a container make networks of its own, `zram` is for swap, and `virtio_balloon` gives freed memory back.
const OPTIONAL_MODULES: [&str; 4] = ["bridge", "veth", "zram", "virtio_balloon"];
const ELF_MAGIC: &[u8] = b"\x7fELF";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";

// The offsets of fields in a bzImage's setup header.
const SETUP_SECTORS: usize = 0x1f1;
const HEADER_MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub struct Kernel {
    pub elf: Vec<u8>,
    /// The name and the bytes of each module that is loaded at boot. A module comes after those that it depends on.
    pub boot_modules: Vec<(String, Vec<u8>)>,
    /// The disk from which a guest loads all other modules.
    pub modules_disk: Vec<u8>,
}

impl Kernel {
    /// Reads the kernel from an unpacked package in `root`, or else downloads Debian's.
    pub fn obtain(root: Option<&Path>) -> Result<Self> {
        if let Some(root) = root {
            return Self::read(root).with_context(|| format!("no usable kernel in {}", root.display()));
        }
        eprintln!("Downloading Debian's cloud kernel");
        let root = tempfile::tempdir_in("/var/tmp")?;
        debian::unpack_kernel(root.path())
            .context("cannot download the guest's kernel; see --kernel-root")?;
        Self::read(root.path())
    }

    /// Reads the newest kernel in `root`, preferring a cloud kernel to any other.
    fn read(root: &Path) -> Result<Self> {
        let directories =
            ["usr/lib/modules", "lib/modules"].into_iter().flat_map(|all| fs::read_dir(root.join(all)));
        let installed = directories.flatten().flatten().filter_map(|directory| {
            let release = directory.file_name().into_string().ok()?;
            Some((find_boot_file(root, &directory.path(), "vmlinuz")?, directory.path(), release))
        });
        let (image, directory, release) = installed
            .max_by_key(|(_, _, release)| (release.contains("cloud"), version_numbers(release)))
            .context(
                "it has no lib/modules/RELEASE with a vmlinuz, either there or as boot/vmlinuz-RELEASE",
            )?;
        ensure!(
            version_numbers(&release) >= vec![6, 4],
            "Linux {release} is older than 6.4, which the guest's upper needs"
        );

        let mut collector = ModuleCollector::read(&directory)?;
        REQUIRED_MODULES.iter().try_for_each(|name| collector.collect(name))?;
        for name in OPTIONAL_MODULES {
            if collector.files.contains_key(name) {
                collector.collect(name)?;
            }
        }
        let config = find_boot_file(root, &directory, "config")
            .map(fs::read_to_string)
            .transpose()?
            .unwrap_or_default();
        let decompresses_modules = config.lines().any(|line| line == "CONFIG_MODULE_DECOMPRESS=y");
        let prepare_module =
            |bytes: Vec<u8>| if decompresses_modules { Ok(bytes) } else { decompress(&bytes) };
        Ok(Self {
            elf: extract_elf(fs::read(image)?)?,
            boot_modules: collector.collected,
            modules_disk: modules_disk::build(&directory, &release, prepare_module)?,
        })
    }
}

/// Finds a kernel's `vmlinuz` or `config`. Debian 13 has those in `boot`, and others have them beside the `modules`.
fn find_boot_file(root: &Path, modules: &Path, name: &str) -> Option<PathBuf> {
    let in_boot = root.join(format!("boot/{name}-{}", modules.file_name()?.display()));
    [in_boot, modules.join(name)].into_iter().find(|path| path.exists())
}

/// Returns the numbers in a kernel's release string, by which releases are ordered.
pub fn version_numbers(release: &str) -> Vec<u64> {
    release
        .split(|character: char| !character.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}

fn decompress(mut bytes: &[u8]) -> Result<Vec<u8>> {
    let mut decompressed = Vec::new();
    match bytes {
        _ if bytes.starts_with(ELF_MAGIC) => decompressed.extend(bytes),
        _ if bytes.starts_with(ZSTD_MAGIC) => decompressed = zstd::decode_all(bytes)?,
        _ if bytes.starts_with(XZ_MAGIC) => lzma_rs::xz_decompress(&mut bytes, &mut decompressed)?,
        _ => bail!("it is compressed with neither zstd nor xz"),
    }
    Ok(decompressed)
}

/// Returns the ELF file inside a bzImage, which is what Firecracker boots. The image's header says where the file
/// is (see `x86/boot.rst` in Linux's documentation).
fn extract_elf(image: Vec<u8>) -> Result<Vec<u8>> {
    if image.starts_with(ELF_MAGIC) {
        return Ok(image);
    }
    let u32_at = |offset: usize| Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512 + u32_at(PAYLOAD_OFFSET)?;
        // The payload's last four bytes are its uncompressed length.
        let end = start + u32_at(PAYLOAD_LENGTH)?.checked_sub(4)?;
        image.get(start..end).filter(|_| image[HEADER_MAGIC..].starts_with(b"HdrS"))
    };
    decompress(payload().context("vmlinuz is not a bzImage")?).context("cannot unpack vmlinuz")
}

/// Collects modules together with the modules that they depend on.
struct ModuleCollector {
    /// The path of each module by name, or `None` if the module is built in or already collected.
    files: HashMap<String, Option<PathBuf>>,
    collected: Vec<(String, Vec<u8>)>,
}

impl ModuleCollector {
    /// Reads the kernel's lists of modules. A package that is only unpacked has those, but has no `modules.dep`.
    fn read(directory: &Path) -> Result<Self> {
        let mut files = HashMap::new();
        for (list, loadable) in [("modules.order", true), ("modules.builtin", false)] {
            for line in fs::read_to_string(directory.join(list))
                .with_context(|| format!("cannot read {list}"))?
                .lines()
            {
                let name =
                    Path::new(line).file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
                files.insert(name, loadable.then(|| directory.join(line)));
            }
        }
        Ok(Self { files, collected: Vec::new() })
    }

    /// Collects a module, after the modules that it depends on.
    fn collect(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let entry = self.files.get_mut(&name).with_context(|| format!("it lacks the module {name}"))?;
        let Some(path) = entry.take() else { return Ok(()) };
        let stored = ["ko", "ko.xz", "ko.zst"]
            .iter()
            .find_map(|extension| fs::read(path.with_extension(extension)).ok());
        let module = decompress(&stored.with_context(|| format!("{} is missing", path.display()))?)?;
        let depends = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
        for dependency in str::from_utf8(depends.unwrap_or_default())?.split_terminator(',') {
            self.collect(dependency)?;
        }
        self.collected.push((name, module));
        Ok(())
    }
}
