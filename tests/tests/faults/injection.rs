//! Injects a fault at a chosen step of an operation.
//!
//! A step is a file, directory, socket or cgroup that Smolder, the jailer or containerd creates, closes after
//! writing, renames or removes. The thread that watches the steps has real-time priority on the lab's one
//! CPU, so it injects the fault before the next step.

use std::collections::HashMap;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::process::Signal;
use smolder_tests::host::{FREE_ALL_SPACE, ROOT, await_snapshotter, list, processes, signal, take_all_space};
use smolder_tests::{Outcome, sh};

/// How long to watch after an operation has answered, since a merge or a garbage collection may follow.
const BACKGROUND_WORK: Duration = Duration::from_secs(1);

/// A process to kill, or a full disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Shim,
    Vmm,
    FileServer,
    Snapshotter,
    Containerd,
    FullDisk,
}

/// One change to the filesystem during an operation.
pub struct Step {
    /// A name like `remove-asleep.json-1`. The name is the same in every run, though the order of steps is
    /// not.
    pub name: String,
    /// The faults that were possible at this step, because their process existed.
    pub faults: Vec<Fault>,
}

impl Step {
    /// Names a step by its event and its file, and numbers it among the `earlier` steps of that kind.
    fn name(event: ReadFlags, file: &str, earlier: &[Self]) -> String {
        let verbs = [
            (ReadFlags::CREATE, "create"),
            (ReadFlags::CLOSE_WRITE, "write"),
            (ReadFlags::MOVED_TO, "rename"),
        ];
        let verb = verbs.iter().find(|(flag, _)| event.contains(*flag)).map_or("remove", |(_, verb)| verb);
        // Leave out numbers, digests and the names of temporary files, which differ in each run.
        let words =
            file.split(|c: char| !c.is_ascii_alphanumeric()).take(if file.starts_with('.') { 0 } else { 3 });
        let words: Vec<_> = words.filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect();
        let kind = format!("{verb}-{}-", words.join("."));
        format!("{kind}{}", 1 + earlier.iter().filter(|step| step.name.starts_with(&kind)).count())
    }
}

impl Fault {
    pub const ALL: [Self; 6] =
        [Self::Shim, Self::Vmm, Self::FileServer, Self::Snapshotter, Self::Containerd, Self::FullDisk];

    /// Returns the `/proc` directories of the processes that this fault kills.
    fn targets(self) -> Vec<PathBuf> {
        let name = match self {
            Self::Shim => "containerd-shim",
            Self::Vmm => "firecracker",
            Self::FileServer => "smolder-files",
            Self::Snapshotter => "smolder-snap",
            Self::Containerd => "containerd\n",
            Self::FullDisk => return Vec::new(),
        };
        // The shim's binary also runs other commands. Only a shim that serves a task has `-socket`.
        let is_target = |process: &PathBuf| {
            let command = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
            !command.is_empty() && (self != Self::Shim || command.contains("-socket"))
        };
        processes(name).into_iter().filter(is_target).collect()
    }

    fn is_possible(self) -> bool {
        self == Self::FullDisk || !self.targets().is_empty()
    }

    fn inject(self) {
        self.targets().iter().for_each(|process| signal(process, Signal::KILL));
        if self == Self::FullDisk {
            take_all_space();
        }
    }

    /// Undoes the fault, as systemd or an operator would.
    pub fn repair(self) {
        match self {
            Self::Snapshotter => sh("systemctl start smolder-snapshotter"),
            Self::Containerd => sh("systemctl start containerd"),
            Self::FullDisk => sh(&format!("{FREE_ALL_SPACE}; sync")),
            Self::Shim | Self::Vmm | Self::FileServer => return,
        };
        await_snapshotter();
    }
}

/// An inotify instance, with the directory of each watch descriptor.
struct Watch {
    events: OwnedFd,
    dirs: HashMap<i32, PathBuf>,
}

impl Watch {
    /// Watches `dir` and the directories under it, but not the filesystems that are mounted there.
    fn add(&mut self, dir: &Path) {
        let is_mount = ["fs", "saved", "rootfs"].iter().any(|name| dir.ends_with(name));
        let steps = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let flags = steps | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        if let Some(Ok(number)) = (!is_mount).then(|| inotify::add_watch(&self.events, dir, flags)) {
            self.dirs.insert(number, dir.into());
            list(dir).iter().for_each(|inner| self.add(inner));
        }
    }
}

/// Runs `operation`, and returns its outcome and its steps up to the fault.
///
/// `plan` names a fault and a step. The fault is injected at that step, or at the first later step at which
/// it is possible, or else after the operation.
pub fn run_with_fault(
    operation: impl FnOnce() -> Outcome + Send,
    plan: Option<(Fault, &str)>,
) -> (Outcome, Vec<Step>) {
    let mut watch = Watch { events: inotify::init(CreateFlags::CLOEXEC).unwrap(), dirs: HashMap::new() };
    let marker_dir = tempfile::tempdir().unwrap();
    let end = marker_dir.path().join("end");
    let bundles = "/run/containerd/io.containerd.runtime.v2.task/default";
    watch.add(marker_dir.path());
    for dir in [ROOT, bundles, "/run/smolder", "/sys/fs/cgroup/default"] {
        watch.add(dir.as_ref());
    }
    let schedule = |policy: &str| sh(&format!("chrt {policy} {}", rustix::thread::gettid().as_raw_pid()));
    schedule("--reset-on-fork --fifo --pid 1");
    std::thread::scope(|scope| {
        let operation = scope.spawn(|| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(operation));
            std::thread::sleep(BACKGROUND_WORK);
            File::create(&end).unwrap();
            outcome.unwrap()
        });
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let events = watch.events.try_clone().unwrap();
        let mut reader = inotify::Reader::new(&events, &mut buffer);
        let mut steps = Vec::new();
        loop {
            let event = reader.next().unwrap();
            let Some(name) = event.file_name().map(|name| name.to_str().unwrap()) else { continue };
            let path = watch.dirs[&event.wd()].join(name);
            if path == end {
                break;
            }
            if event.events().contains(ReadFlags::ISDIR) && !event.events().contains(ReadFlags::DELETE) {
                watch.add(&path);
            }
            let faults =
                Fault::ALL.into_iter().filter(|fault| plan.is_none() && fault.is_possible()).collect();
            steps.push(Step { name: Step::name(event.events(), name, &steps), faults });
            let has_happened = |chosen| steps.iter().any(|step| step.name == chosen);
            if plan.is_some_and(|(fault, chosen)| has_happened(chosen) && fault.is_possible()) {
                break;
            }
        }
        if let Some((fault, _)) = plan {
            fault.inject();
        }
        schedule("--other --pid 0");
        (operation.join().unwrap(), steps)
    })
}
