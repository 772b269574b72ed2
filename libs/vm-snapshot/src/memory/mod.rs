//! A guest's memory on disk: a sparse file that Firecracker maps, and a checksum for each page in it.

mod blocks;
mod changed_pages;
mod file;
mod mapping;
mod page_map;
#[cfg(test)]
mod tests;
mod vmcoreinfo;
pub mod working_set;

pub use self::blocks::PAGE;
pub use self::changed_pages::{ChangedPages, ProcessMemory};
pub use self::file::Memory;
pub use self::page_map::PageMap;
