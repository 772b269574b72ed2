//! The guest's kernel, from a distribution's package: its ELF image and the modules that a guest needs.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::system;

const NEEDED: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "virtio_net", "fuse", "vmw_vsock_virtio_transport", "erofs", "overlay"];
/// A guest loads no module later. Two of these let a container make networks of its own, and one is for swap.
const WELCOME: [&str; 3] = ["bridge", "veth", "zram"];
const ELF: &[u8] = b"\x7fELF";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const XZ: &[u8] = b"\xfd7zXZ\0";

pub struct Kernel {
    pub elf: Vec<u8>,
    /// By name, each after those that it depends on.
    pub modules: Vec<(String, Vec<u8>)>,
}

impl Kernel {
    pub fn obtain(root: Option<&Path>) -> Result<Self> {
        if let Some(root) = root {
            return Self::read(root).with_context(|| format!("no usable kernel in {}", root.display()));
        }
        // mmdebstrap checks Debian's signatures, includes its security updates, and installs nothing.
        eprintln!("Downloading Debian's cloud kernel");
        let work = tempfile::tempdir_in("/var/tmp")?;
        let root = work.path().join("debian");
        let options =
            ["--variant=extract", "--include=linux-image-cloud-amd64", "--skip=setup/mknod", "trixie"];
        system::output(Command::new("mmdebstrap").args(options).arg(&root)).context(
            "cannot download the guest's kernel; install mmdebstrap and debian-archive-keyring, or pass --kernel-root",
        )?;
        Self::read(&root)
    }

    /// Takes the newest kernel, and a cloud one over any other.
    fn read(root: &Path) -> Result<Self> {
        let names = fs::read_dir(root.join("boot"))
            .context("it has no boot/")?
            .flatten()
            .map(|entry| entry.file_name());
        let releases = names.filter_map(|name| Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned()));
        let release = releases.max_by_key(|release| (release.contains("cloud"), numbers(release)));
        let release = release.context("it has no boot/vmlinuz-RELEASE")?;
        ensure!(
            numbers(&release) >= vec![6, 4],
            "Linux {release} is older than 6.4, which the guest's upper needs"
        );

        let folders = ["usr/lib/modules", "lib/modules"].map(|folder| root.join(folder).join(&release));
        let folder = folders
            .iter()
            .find(|folder| folder.exists())
            .with_context(|| format!("{release} has no modules"))?;
        let mut catalogue = Catalogue::read(folder)?;
        NEEDED.iter().try_for_each(|name| catalogue.take(name))?;
        for name in WELCOME {
            if catalogue.files.contains_key(name) {
                catalogue.take(name)?;
            }
        }
        Ok(Self {
            elf: elf(fs::read(root.join(format!("boot/vmlinuz-{release}")))?)?,
            modules: catalogue.taken,
        })
    }
}

fn numbers(release: &str) -> Vec<u64> {
    release
        .split(|character: char| !character.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}

fn decompress(mut bytes: &[u8]) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    match bytes {
        _ if bytes.starts_with(ELF) => plain.extend(bytes),
        _ if bytes.starts_with(ZSTD) => plain = zstd::decode_all(bytes)?,
        _ if bytes.starts_with(XZ) => lzma_rs::xz_decompress(&mut bytes, &mut plain)?,
        _ => bail!("it is compressed with neither zstd nor xz"),
    }
    Ok(plain)
}

/// Firecracker boots the ELF inside a bzImage, whose header says where that is (Linux, `x86/boot.rst`).
fn elf(image: Vec<u8>) -> Result<Vec<u8>> {
    if image.starts_with(ELF) {
        return Ok(image);
    }
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
        // Its last four bytes are its uncompressed length.
        image.get(start..start + word(0x24c)?.checked_sub(4)?).filter(|_| image[0x202..].starts_with(b"HdrS"))
    };
    decompress(payload().context("vmlinuz is not a bzImage")?).context("cannot unpack vmlinuz")
}

struct Catalogue {
    /// `None` for one that is built in or already taken.
    files: HashMap<String, Option<PathBuf>>,
    taken: Vec<(String, Vec<u8>)>,
}

impl Catalogue {
    /// A package that is only unpacked has no `modules.dep`, but it does have these lists.
    fn read(folder: &Path) -> Result<Self> {
        let mut files = HashMap::new();
        for (list, loadable) in [("modules.order", true), ("modules.builtin", false)] {
            for line in
                fs::read_to_string(folder.join(list)).with_context(|| format!("cannot read {list}"))?.lines()
            {
                let name =
                    Path::new(line).file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
                files.insert(name, loadable.then(|| folder.join(line)));
            }
        }
        Ok(Self { files, taken: Vec::new() })
    }

    fn take(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let entry = self.files.get_mut(&name).with_context(|| format!("it lacks the module {name}"))?;
        let Some(path) = entry.take() else { return Ok(()) };
        let stored = ["ko", "ko.xz", "ko.zst"]
            .iter()
            .find_map(|extension| fs::read(path.with_extension(extension)).ok());
        let module = decompress(&stored.with_context(|| format!("{} is missing", path.display()))?)?;
        let depends = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
        for dependency in str::from_utf8(depends.unwrap_or_default())?.split_terminator(',') {
            self.take(dependency)?;
        }
        self.taken.push((name, module));
        Ok(())
    }
}
