//! Lets a fault strike at a chosen step of an operation.
//!
//! A step is a file, folder, socket or cgroup that Smolder, the jailer or containerd creates, closes after
//! writing, renames or removes. The thread that counts them has real-time priority on the lab's one
//! CPU, so it acts before the next.

use std::collections::HashMap;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::process::Signal;
use smolder_tests::host::{ROOT, await_snapshotter, list, processes, signal, take_all_space};
use smolder_tests::{Outcome, sh};

/// Some of an operation goes on after its answer: a merge, a collection.
const AFTERMATH: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Shim,
    Vmm,
    FileServer,
    Snapshotter,
    Containerd,
    FullDisk,
}

pub struct Step {
    /// As in `remove-asleep.json-1`. It stays the same from run to run, where its place among the steps may not.
    pub name: String,
    /// Those that had something to strike.
    pub faults: Vec<Fault>,
}

impl Step {
    fn name(event: ReadFlags, file: &str, earlier: &[Self]) -> String {
        let verbs = [
            (ReadFlags::CREATE, "create"),
            (ReadFlags::CLOSE_WRITE, "write"),
            (ReadFlags::MOVED_TO, "rename"),
        ];
        let verb = verbs.iter().find(|(flag, _)| event.contains(*flag)).map_or("remove", |(_, verb)| verb);
        // Numbers, digests and the names of temporary files differ each time.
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

    fn victims(self) -> Vec<PathBuf> {
        let name = match self {
            Self::Shim => "containerd-shim",
            Self::Vmm => "firecracker",
            Self::FileServer => "smolder-files",
            Self::Snapshotter => "smolder-snap",
            Self::Containerd => "containerd\n",
            Self::FullDisk => return Vec::new(),
        };
        // The shim's program has other uses. Only when it serves a task is it given a socket.
        let is_meant = |process: &PathBuf| {
            let command = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
            !command.is_empty() && (self != Self::Shim || command.contains("-socket"))
        };
        processes(name).into_iter().filter(is_meant).collect()
    }

    fn is_possible(self) -> bool {
        self == Self::FullDisk || !self.victims().is_empty()
    }

    fn strike(self) {
        self.victims().iter().for_each(|process| signal(process, Signal::KILL));
        if self == Self::FullDisk {
            take_all_space();
        }
    }

    /// As systemd or an operator would.
    pub fn heal(self) {
        match self {
            Self::Snapshotter => sh("systemctl start smolder-snapshotter"),
            Self::Containerd => sh("systemctl start containerd"),
            Self::FullDisk => sh(&format!("rm -f {ROOT}/filler; sync")),
            Self::Shim | Self::Vmm | Self::FileServer => return,
        };
        await_snapshotter();
    }
}

struct Watch {
    events: OwnedFd,
    folders: HashMap<i32, PathBuf>,
}

impl Watch {
    fn add(&mut self, folder: &Path) {
        let is_mount = ["fs", "saved", "rootfs"].iter().any(|name| folder.ends_with(name));
        let steps = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let flags = steps | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        if let Some(Ok(number)) = (!is_mount).then(|| inotify::add_watch(&self.events, folder, flags)) {
            self.folders.insert(number, folder.into());
            list(folder).iter().for_each(|inner| self.add(inner));
        }
    }
}

/// Returns the operation's outcome, and its steps up to the fault. That strikes at the first step from
/// the chosen one at which it can, or else afterwards.
pub fn during(
    operation: impl FnOnce() -> Outcome + Send,
    plan: Option<(Fault, &str)>,
) -> (Outcome, Vec<Step>) {
    let mut watch = Watch { events: inotify::init(CreateFlags::CLOEXEC).unwrap(), folders: HashMap::new() };
    let marks = tempfile::tempdir().unwrap();
    let end = marks.path().join("end");
    let bundles = "/run/containerd/io.containerd.runtime.v2.task/default";
    watch.add(marks.path());
    for folder in [ROOT, bundles, "/run/smolder", "/sys/fs/cgroup/default"] {
        watch.add(folder.as_ref());
    }
    let schedule = |policy: &str| sh(&format!("chrt {policy} {}", rustix::thread::gettid().as_raw_pid()));
    schedule("--reset-on-fork --fifo --pid 1");
    std::thread::scope(|scope| {
        let operation = scope.spawn(|| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(operation));
            std::thread::sleep(AFTERMATH);
            File::create(&end).unwrap();
            outcome.unwrap()
        });
        let (mut buffer, events) = ([MaybeUninit::uninit(); 4096], watch.events.try_clone().unwrap());
        let (mut reader, mut steps) = (inotify::Reader::new(&events, &mut buffer), Vec::new());
        loop {
            let event = reader.next().unwrap();
            let Some(name) = event.file_name().map(|name| name.to_str().unwrap()) else { continue };
            let path = watch.folders[&event.wd()].join(name);
            if path == end {
                break;
            }
            if event.events().contains(ReadFlags::ISDIR) && !event.events().contains(ReadFlags::DELETE) {
                watch.add(&path);
            }
            let faults =
                Fault::ALL.into_iter().filter(|fault| plan.is_none() && fault.is_possible()).collect();
            steps.push(Step { name: Step::name(event.events(), name, &steps), faults });
            let has_come = |chosen| steps.iter().any(|step| step.name == chosen);
            if plan.is_some_and(|(fault, chosen)| has_come(chosen) && fault.is_possible()) {
                break;
            }
        }
        plan.iter().for_each(|(fault, _)| fault.strike());
        schedule("--other --pid 0");
        (operation.join().unwrap(), steps)
    })
}
