//! The timed steps of unpacking one image, in a containerd of the benchmark's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_tests::daemons::{Daemons, Options, Programs, quote_path};
use smolder_tests::host::{processes, read_counter};

use super::images::Image;
use crate::timing::seconds;

/// The gzip decoder of containerd's own differs, which use `igzip` or `unpigz` if one is installed.
#[derive(Clone, Copy, PartialEq)]
pub enum Inflater {
    BuiltIn,
    Igzip,
}

/// A containerd and a snapshotter, with one image in the content store.
pub struct Unpacker {
    daemons: Daemons,
    /// The digest of the image's manifest.
    manifest: String,
    /// The name of the image's snapshot.
    snapshot: String,
}

impl Unpacker {
    /// Starts the daemons, and imports `image` without unpacking it.
    pub fn start(image: &Image, inflater: Inflater) -> Self {
        Self::start_with_settings(image, inflater, "")
    }

    /// Does what [`Self::start`] does, with more lines in the snapshotter's configuration.
    pub fn start_with_settings(image: &Image, inflater: Inflater, settings: &str) -> Self {
        let programs = Programs {
            snapshotter: std::env::current_exe().unwrap().with_file_name("smolder-snapshotter"),
            containerd: "containerd".into(),
        };
        let no_igzip = (inflater != Inflater::Igzip).to_string();
        let env = [("CONTAINERD_DISABLE_PIGZ", "true"), ("CONTAINERD_DISABLE_IGZIP", &no_igzip)];
        let daemons =
            Daemons::start(&programs, &Options { containerd_env: &env, settings, prepares_root: true });
        daemons.ctr(&format!("images import --local --no-unpack {}", quote_path(image.archive.path()))).ok();
        let manifest = daemons.ctr("images ls | awk 'NR == 2 {print $3}'").ok();
        let unpacker = Self { daemons, manifest, snapshot: image.diff_id.clone() };
        unpacker.sync();
        unpacker
    }

    fn ctr(&self, arguments: &str) -> String {
        self.daemons.ctr(arguments).ok()
    }

    /// Unpacks the image, and returns the seconds that it took.
    pub fn unpack(&self, snapshotter: &str) -> f64 {
        seconds(|| drop(self.ctr(&format!("snapshots unpack --snapshotter {snapshotter} {}", self.manifest))))
    }

    /// Prepares the first container's snapshot, and returns the seconds that it took. In this step Smolder
    /// makes and mounts the image disk.
    pub fn prepare(&self, snapshotter: &str) -> f64 {
        let command = format!("snapshots --snapshotter {snapshotter} prepare first {}", self.snapshot);
        seconds(|| drop(self.ctr(&command)))
    }

    /// Syncs the daemons' filesystems, and returns the seconds that it took.
    pub fn sync(&self) -> f64 {
        seconds(|| self.daemons.sync())
    }

    /// Removes all that a round has made, so that the next round can neither use it nor wait for it.
    pub fn clear(&self, snapshotter: &str) {
        let snapshots = format!("snapshots --snapshotter {snapshotter}");
        let first = if self.ctr(&format!("{snapshots} ls")).contains("\nfirst ") { "first" } else { "" };
        self.ctr(&format!("{snapshots} rm {first} {}", self.snapshot));
        self.daemons.collect_garbage();
        assert_eq!(fs::read_dir(self.daemons.store().join("blobs")).unwrap().count(), 0);
        self.sync();
    }

    /// Unpacks the image with Smolder, and returns the disk space of its blob in MB.
    pub fn blob_megabytes(&self) -> f64 {
        self.unpack("smolder");
        let blobs = fs::read_dir(self.daemons.store().join("blobs")).unwrap();
        blobs.map(|blob| blob.unwrap().metadata().unwrap().blocks() * 512).sum::<u64>() as f64 / 1e6
    }

    /// Returns the number of inodes in the image, as Smolder has unpacked it.
    pub fn inodes(&self) -> f64 {
        self.ctr("snapshots --snapshotter smolder usage -b | awk 'NR == 2 {print $3}'").parse().unwrap()
    }

    /// Unpacks the image with Smolder, and returns the peak resident memory of the snapshotter and its parser process together, in MiB.
    pub fn peak_mib(&self) -> f64 {
        let snapshotter = self.daemons.snapshotter_pid().to_string();
        let peak_of = |process: &Path| read_counter(&process.join("status"), "VmHWM:");
        let mut parser_kib = 0;
        std::thread::scope(|scope| {
            let unpack = scope.spawn(|| self.unpack("smolder"));
            // A process's peak can be read only while the process lives.
            while !unpack.is_finished() {
                let is_own = |parser: &PathBuf| {
                    read_counter(&parser.join("status"), "PPid:").to_string() == snapshotter
                };
                parser_kib = processes("smolder-parser")
                    .into_iter()
                    .filter(is_own)
                    .map(|parser| peak_of(&parser))
                    .fold(parser_kib, u64::max);
            }
        });
        self.clear("smolder");
        (parser_kib + peak_of(&Path::new("/proc").join(&snapshotter))) as f64 / 1024.0
    }
}
