//! What all of the container's processes share: its root filesystem, cgroup and seccomp filter.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use smolder_proto::{Root, Seccomp};

use crate::cgroup::Cgroup;
use crate::sys;

pub const ROOTFS: &str = "/rootfs";

pub struct Container {
    pub cgroup: Cgroup,
    pub seccomp: Option<Seccomp>,
    /// The ID of its first process.
    pub first: u32,
}

impl Container {
    pub fn create(spec: &smolder_proto::Container, first: u32) -> Result<Self> {
        mount_root(&spec.root.unwrap_or_default())?;
        let cgroup = Cgroup::create()?;
        spec.limits.iter().try_for_each(|limits| cgroup.limit(limits))?;
        sys::attach_device_filter(cgroup.folder(), &spec.device_filter)
            .context("cannot load the device filter")?;
        Ok(Self { cgroup, seccomp: spec.seccomp.clone(), first })
    }
}

fn mount_root(root: &Root) -> Result<()> {
    let mount_new = |source: &str, target: &str, kind: &str, flags, options: String| -> Result<()> {
        fs::create_dir(target)?;
        mount(source, target, kind, flags, &*CString::new(options)?)
            .with_context(|| format!("cannot mount {target}"))
    };
    mount_new("/dev/vda", "/image", "erofs", MountFlags::RDONLY, String::new())?;
    let limits = format!("size={},nr_inodes={},noswap,mode=700", root.upper_bytes, root.upper_inodes);
    mount_new("upper", "/upper", "tmpfs", MountFlags::empty(), limits)?;
    fs::create_dir("/upper/work")?;
    // An overlay's root has the attributes of its upper's.
    fs::create_dir("/upper/fs")?;
    chown("/upper/fs", Some(root.uid), Some(root.gid))?;
    fs::set_permissions("/upper/fs", Permissions::from_mode(root.mode))?;
    let layers =
        "lowerdir=/image,upperdir=/upper/fs,workdir=/upper/work,index=off,metacopy=off,redirect_dir=off";
    mount_new("overlay", ROOTFS, "overlay", MountFlags::empty(), layers.into())
}
