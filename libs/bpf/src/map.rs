//! eBPF maps: the tables that a program shares with user space.
#![expect(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::syscall::{Command, bpf, bpf_create, fd_field, pointer_field, size_field};

const BPF_MAP_TYPE_HASH: u32 = 1;
const BPF_MAP_TYPE_LRU_HASH: u32 = 9;
const BPF_MAP_TYPE_SOCKMAP: u32 = 15;
const BPF_MAP_TYPE_QUEUE: u32 = 22;
const BPF_F_NO_PREALLOC: u32 = 1;

/// A map from keys of type `K` to values of type `V`.
///
/// No constructor makes a per-CPU map, so the kernel always reads or writes exactly one `V`.
pub struct Map<K, V> {
    fd: OwnedFd,
    types: PhantomData<(K, V)>,
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<K: IntoBytes + Immutable, V: FromBytes + IntoBytes + Immutable> Map<K, V> {
    fn create(map_type: u32, max_entries: u32, flags: u32) -> io::Result<Self> {
        let attr = [map_type, size_field(size_of::<K>()), size_field(size_of::<V>()), max_entries, flags];
        // SAFETY: `attr` holds no pointer, and the command returns a new descriptor.
        let fd = unsafe { bpf_create(Command::MapCreate, &attr) }?;
        Ok(Self { fd, types: PhantomData })
    }

    /// Creates a hash map that allocates memory only for the entries that it holds.
    pub fn hash(max_entries: u32) -> io::Result<Self> {
        Self::create(BPF_MAP_TYPE_HASH, max_entries, BPF_F_NO_PREALLOC)
    }

    /// Creates a hash map that drops its least recently used entries when it is full. All its memory is allocated at once.
    pub fn lru_hash(max_entries: u32) -> io::Result<Self> {
        Self::create(BPF_MAP_TYPE_LRU_HASH, max_entries, 0)
    }

    /// Creates an array of sockets. A socket is inserted by its file descriptor.
    pub fn sockmap(max_entries: u32) -> io::Result<Self> {
        Self::create(BPF_MAP_TYPE_SOCKMAP, max_entries, 0)
    }

    /// Adds an entry, or replaces the value of an existing entry.
    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        let attr = [[fd_field(self), 0], pointer_field(key), pointer_field(value)];
        // SAFETY: the kernel reads one key and one value, of the sizes that the map was created with.
        unsafe { bpf(Command::MapUpdateElem, attr.as_flattened()) }.map(drop)
    }

    /// Returns the value for `key`, or `None` if the map has no such entry.
    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        let attr = [[fd_field(self), 0], pointer_field(key), pointer_field(&raw mut value)];
        // SAFETY: the kernel reads one key and writes one value, and any bytes are a valid `V`.
        unsafe { bpf(Command::MapLookupElem, attr.as_flattened()) }.ok()?;
        Some(value)
    }

    /// Returns the key that follows `previous` in the map's own order, or the first key for `None`.
    pub fn next_key(&self, previous: Option<&K>) -> io::Result<Option<K>>
    where
        K: FromBytes,
    {
        let mut key = K::new_zeroed();
        let previous = previous.map_or([0; 2], |previous| pointer_field(previous));
        let attr = [[fd_field(self), 0], previous, pointer_field(&raw mut key)];
        // SAFETY: the kernel reads at most one key and writes one, and any bytes are a valid `K`.
        match unsafe { bpf(Command::MapGetNextKey, attr.as_flattened()) } {
            Ok(_) => Ok(Some(key)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Removes an entry. Fails if the map has no entry for `key`.
    pub fn remove(&self, key: &K) -> io::Result<()> {
        let attr = [[fd_field(self), 0], pointer_field(key)];
        // SAFETY: the kernel reads one key, of the size that the map was created with.
        unsafe { bpf(Command::MapDeleteElem, attr.as_flattened()) }.map(drop)
    }
}

impl<V: FromBytes + IntoBytes + Immutable> Map<(), V> {
    /// Creates a first-in, first-out queue.
    pub fn queue(max_entries: u32) -> io::Result<Self> {
        Self::create(BPF_MAP_TYPE_QUEUE, max_entries, 0)
    }

    /// Removes and returns the oldest value, or returns `None` if the queue is empty.
    pub fn pop(&self) -> Option<V> {
        let mut value = V::new_zeroed();
        let no_key = [0; 2];
        let attr = [[fd_field(self), 0], no_key, pointer_field(&raw mut value)];
        // SAFETY: the kernel writes one value of the map's value size, and any bytes are a valid `V`.
        unsafe { bpf(Command::MapLookupAndDeleteElem, attr.as_flattened()) }.ok()?;
        Some(value)
    }
}
