//! The `inotify` events that a guest's processes get for the host's changes.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::caching::Share;
use crate::guest::Guest;

/// Watches for all changes, but not for reads.
struct Watcher(OwnedFd);

impl Watcher {
    fn new(paths: &[&Path]) -> Self {
        let fd = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
        let flags =
            WatchFlags::ALL_EVENTS - WatchFlags::ACCESS - WatchFlags::OPEN - WatchFlags::CLOSE_NOWRITE;
        for path in paths {
            inotify::add_watch(&fd, *path, flags).unwrap();
        }
        Self(fd)
    }

    /// Returns the events before the creation of a directory with the name `end`.
    fn events(&self) -> Vec<String> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let mut events = Vec::new();
        loop {
            let Ok(event) = reader.next() else {
                let timeout = Timespec { tv_sec: 10, tv_nsec: 0 };
                let ready = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout));
                assert_eq!(ready, Ok(1), "only these came: {events:#?}");
                continue;
            };
            match event.file_name() {
                Some(name) if name == c"end" && event.events().contains(ReadFlags::CREATE) => return events,
                Some(name) if name == c"end" => {}
                name => events.push(format!("{} {:?} {name:?}", event.wd(), event.events())),
            }
        }
    }
}

fn mark_end(root: &Path) {
    fs::create_dir(root.join("end")).and_then(|()| fs::remove_dir(root.join("end"))).unwrap();
}

#[test]
fn a_watcher_in_the_guest_gets_the_events_that_one_on_the_host_gets() {
    let share = Share::new("ext4");
    let root = share.path();
    ["dir", "unwatched"].iter().for_each(|name| fs::create_dir(root.join(name)).unwrap());
    let guest = Guest::new(&root);
    let watchers = [root.clone(), guest.path()].map(|root| Watcher::new(&[&root, &root.join("dir")]));
    let rename = |from, to| fs::rename(root.join(from), root.join(to));
    let steps: [&dyn Fn() -> std::io::Result<()>; 12] = [
        &|| fs::write(root.join("file"), "new"),
        &|| File::options().append(true).open(root.join("file"))?.write_all(b"more"),
        &|| fs::set_permissions(root.join("file"), Permissions::from_mode(0o600)),
        &|| rename("file", "dir/moved"),
        &|| symlink("target", root.join("link")),
        &|| rename("link", "dir/moved"),
        &|| rename("dir/moved", "unwatched/away"),
        &|| rename("unwatched/away", "back"),
        &|| fs::remove_file(root.join("back")),
        &|| fs::create_dir(root.join("new")),
        &|| rename("new", "dir/new"),
        &|| fs::remove_dir(root.join("dir/new")),
    ];
    for (number, step) in steps.iter().enumerate() {
        step().unwrap();
        mark_end(&root);
        let [on_host, in_guest] = watchers.each_ref().map(Watcher::events);
        assert!(!on_host.is_empty());
        assert_eq!(in_guest, on_host, "step {number}");
    }
    assert_eq!(fs::read_dir(guest.path()).unwrap().count(), 2);
}

#[test]
fn the_watcher_of_one_file_reads_the_new_text_and_hears_when_the_file_is_replaced() {
    let share = Share::new("ext4");
    let root = share.path();
    fs::create_dir(root.join("dir")).unwrap();
    fs::write(root.join("dir/file"), "old").unwrap();
    let guest = Guest::new(&root);
    let file = guest.path().join("dir/file");
    let watcher = Watcher::new(&[&guest.path(), &file]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    let has_event = |name: &str| {
        mark_end(&root);
        let events = watcher.events();
        assert!(events.iter().any(|event| event.starts_with('2') && event.contains(name)), "{events:#?}");
    };

    fs::write(root.join("dir/file"), "new").unwrap();
    has_event("MODIFY");
    assert_eq!(fs::read_to_string(&file).unwrap(), "new");
    fs::write(root.join("dir/other"), "other").unwrap();
    fs::rename(root.join("dir/other"), root.join("dir/file")).unwrap();
    has_event("ATTRIB");
    assert_eq!(fs::read_to_string(&file).unwrap(), "other");
}

#[test]
fn a_guests_own_changes_are_reported_once() {
    let share = Share::new("ext4");
    let guest = Guest::new(&share.path());
    let watchers = [share.path(), guest.path()].map(|root| Watcher::new(&[&root]));
    let root = guest.path();
    fs::write(root.join("file"), "text").unwrap();
    fs::create_dir(root.join("dir")).unwrap();
    fs::rename(root.join("file"), root.join("moved")).unwrap();
    fs::set_permissions(root.join("moved"), Permissions::from_mode(0o600)).unwrap();
    fs::remove_file(root.join("moved")).unwrap();
    mark_end(&share.path());
    // The host sees the file closed only when the guest's kernel has released it, which may be later.
    let [mut on_host, mut in_guest] = watchers.each_ref().map(Watcher::events);
    [&mut on_host, &mut in_guest]
        .into_iter()
        .for_each(|events| events.retain(|event| !event.contains("CLOSE")));
    assert_eq!(in_guest, on_host);
}

#[test]
fn a_write_of_the_hosts_is_reported_while_the_guest_keeps_reading_the_file() {
    let share = Share::new("ext4");
    let root = share.path();
    let mut file = File::create(root.join("file")).unwrap();
    let guest = Guest::new(&root);
    let watcher = Watcher::new(&[&guest.path()]);
    for _ in 0..30 {
        std::thread::scope(|scope| {
            scope.spawn(|| (0..20).for_each(|_| drop(File::open(guest.path().join("file")).unwrap())));
            std::thread::sleep(std::time::Duration::from_micros(300));
            file.write_all(b"more").unwrap();
        });
        mark_end(&root);
        assert!(watcher.events().iter().any(|event| event.contains("MODIFY")));
    }
}
