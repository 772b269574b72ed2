//! `smolder-shares-1`: that line, a head, records that each follow a tag, and a checksum of it all.
//! Nodes come before handles, and those before locks. Numbers are in the host's byte order, as the
//! guest's memory is.

use std::io::{self, BufWriter, ErrorKind, Write};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::wire::messages;

const NAME: &str = "smolder-shares-";
const VERSION: &str = "1\n";

pub mod tag {
    pub const NODE: u8 = 1;
    pub const HANDLE: u8 = 2;
    pub const OWNER: u8 = 3;
}

// A head is followed by the label, a node by its path, and an owner by its handles and its ranges.
// Each of those is a list, which begins with its length.
messages! {
    Head { last_node: u64, last_handle: u64 }
    SavedNode { id: u64, lookups: u64, shown: u64, place: u32, kind: u32 }
    SavedHandle { id: u64, node: u64, flags: u32, flock: i32, error: i32, unused: u32 }
    SavedOwner { node: u64, owner: u64 }
}

const EMPTY_SUM: u64 = 0xcbf2_9ce4_8422_2325;

/// FNV-1a.
fn checksum(sum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(sum, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

pub fn damaged(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the saved state is damaged: {cause}"))
}

pub struct Writer<W: Write> {
    to: BufWriter<W>,
    sum: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(to: W) -> io::Result<Self> {
        let mut writer = Self { to: BufWriter::with_capacity(64 << 10, to), sum: EMPTY_SUM };
        writer.put(NAME)?.put(VERSION)?;
        Ok(writer)
    }

    pub fn put(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> io::Result<&mut Self> {
        self.sum = checksum(self.sum, value.as_bytes());
        self.to.write_all(value.as_bytes())?;
        Ok(self)
    }

    pub fn list(&mut self, values: &[impl IntoBytes + Immutable]) -> io::Result<&mut Self> {
        self.put(&(values.len() as u64))?.put(values)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.to.write_all(self.sum.as_bytes())?;
        self.to.flush()
    }
}

pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(file: &'a [u8]) -> io::Result<Self> {
        let (summed, sum) = file.split_last_chunk().ok_or_else(|| damaged("it is cut short"))?;
        let named = summed.strip_prefix(NAME.as_bytes()).ok_or_else(|| damaged("it has no header"))?;
        let records = named.strip_prefix(VERSION.as_bytes()).ok_or_else(|| {
            io::Error::other("the saved state is damaged, or in the format of a later version of Smolder")
        })?;
        let intact = checksum(EMPTY_SUM, summed) == u64::from_ne_bytes(*sum);
        if intact { Ok(Self(records)) } else { Err(damaged("its checksum is wrong")) }
    }

    pub fn tag(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn take<T: FromBytes>(&mut self) -> io::Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| damaged("a record is cut short"))?;
        self.0 = rest;
        Ok(value)
    }

    pub fn list<T: FromBytes>(&mut self) -> io::Result<Vec<T>> {
        (0..self.take::<u64>()?).map(|_| self.take()).collect()
    }
}
