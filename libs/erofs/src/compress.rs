//! Makes a compressed copy of a blob. The copy has the same tree, and can be merged with blobs that are not compressed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::compressed_file::{CompressedFile, EXTENT_BYTES};
use crate::data::DataWriter;
use crate::error::Error;
use crate::format::{BLOCK, BLOCK_BYTES, Volume};
use crate::fragment::Fragment;
use crate::limits::{Budget, Limits};
use crate::reader;
use crate::tree::{Content, Tree};
use crate::writer::{self, Summary};

/// Writes `blob`, which must not be compressed, to the empty file `output` with its files compressed by LZ4, and its
/// small files packed together.
pub fn compress_blob(blob: &File, output: &File, limits: Limits) -> Result<Summary, Error> {
    let mut tree = reader::read_layer(blob, &mut Budget::new(limits))?.tree;
    let mut copier = Copier {
        blob,
        data: DataWriter::new(output, None),
        extent: vec![0; EXTENT_BYTES],
        compressed: vec![0; lz4_flex::block::get_maximum_output_size(EXTENT_BYTES)],
    };
    let ids = Vec::from_iter(tree.nodes().map(|(id, _)| id));
    if tree.nodes().any(|(_, node)| matches!(node.content, Content::Compressed(_) | Content::Fragment(_))) {
        return Err(Error::Damaged("it is compressed already"));
    }
    copier.pack_small_files(&mut tree)?;
    for id in ids {
        match &mut tree[id].content {
            &mut Content::File { size: size @ 1.., block } => {
                tree[id].content = copier.store_file(block, size)?
            }
            Content::Sparse(file) => {
                for run in &mut file.runs {
                    run.block = copier.copy(run.block, u64::from(run.length) * BLOCK_BYTES)?;
                }
            }
            _ => {}
        }
    }
    writer::write(&tree, output, copier.data.finish()?, Volume::Layer)
}

/// Moves files' data from one blob to the next.
struct Copier<'a> {
    blob: &'a File,
    data: DataWriter<'a>,
    extent: Vec<u8>,
    compressed: Vec<u8>,
}

impl Copier<'_> {
    /// Stores the tree's small files as fragments, one directly after another.
    fn pack_small_files(&mut self, tree: &mut Tree) -> Result<(), Error> {
        let small_files = tree.nodes().filter_map(|(id, node)| match node.content {
            Content::File { size, block } if Fragment::suits(size) => Some((id, size, block)),
            _ => None,
        });
        let small_files = Vec::from_iter(small_files);
        let (_, base) = self.data.allocate(small_files.iter().map(|&(_, size, _)| size).sum())?;
        let mut position = 0;
        for (id, size, block) in small_files {
            let data = &mut self.extent[..usize::try_from(size).expect("the file is small")];
            self.blob.read_exact_at(data, u64::from(block) * BLOCK_BYTES).map_err(Error::Read)?;
            self.data.fill(base, position..position + size, &mut &*data)?;
            tree[id].content = Content::Fragment(Fragment { size, offset: base + position });
            position += size;
        }
        Ok(())
    }

    /// Stores the file whose data begins at `block`, and returns its content in the new blob.
    fn store_file(&mut self, block: u32, size: u64) -> Result<Content, Error> {
        let start = u64::from(block) * BLOCK_BYTES;
        // A compressed file has no holes, and each extent of zeros would take a block.
        if size > EXTENT_BYTES as u64 && self.data_bytes(start, size).map_err(Error::Read)? < size / 2 {
            return Ok(Content::File { size, block: self.copy(block, size)? });
        }
        let block = self.data.next_block();
        let offsets = (0..size).step_by(EXTENT_BYTES);
        let stored_blocks = offsets
            .map(|offset| self.store_extent(start + offset, size - offset))
            .collect::<Result<_, _>>()?;
        let file = CompressedFile { size, block, stored_blocks };
        let has_shrunk = u64::from(file.total_blocks()) < size.div_ceil(BLOCK_BYTES);
        Ok(if has_shrunk { Content::Compressed(file) } else { Content::File { size, block } })
    }

    fn data_bytes(&self, start: u64, size: u64) -> io::Result<u64> {
        smolder_sparse::extents(self.blob, start..start + size)
            .map(|extent| extent.map(|data| data.end - data.start))
            .sum()
    }

    /// Stores the extent at `offset` of the old blob, from which the file has `rest` bytes left. Returns the blocks that it takes.
    fn store_extent(&mut self, offset: u64, rest: u64) -> Result<u8, Error> {
        let extent =
            &mut self.extent[..usize::try_from(rest).map_or(EXTENT_BYTES, |rest| rest.min(EXTENT_BYTES))];
        self.blob.read_exact_at(extent, offset).map_err(Error::Read)?;
        let blocks = extent.len().div_ceil(BLOCK);
        let compressed_bytes = match blocks {
            1 => BLOCK,
            _ => lz4_flex::block::compress_into(extent, &mut self.compressed)
                .expect("the buffer has the largest size"),
        };
        // Compressed data lies at the end of its blocks, after zeros.
        let (mut bytes, padding) = if compressed_bytes.div_ceil(BLOCK) < blocks {
            (
                &self.compressed[..compressed_bytes],
                compressed_bytes.next_multiple_of(BLOCK) - compressed_bytes,
            )
        } else {
            (&*extent, 0)
        };
        let stored_bytes = padding + bytes.len();
        let (_, base) = self.data.allocate(stored_bytes as u64)?;
        self.data.fill(base, padding as u64..stored_bytes as u64, &mut bytes)?;
        Ok(stored_bytes.div_ceil(BLOCK).try_into().expect("an extent has few blocks"))
    }

    /// Copies `size` bytes from `block` of the old blob with their holes, and returns their block in the new blob.
    fn copy(&mut self, block: u32, size: u64) -> Result<u32, Error> {
        let start = u64::from(block) * BLOCK_BYTES;
        let new_block = self.data.next_block();
        let (_, base) = self.data.allocate(size)?;
        for data in smolder_sparse::extents(self.blob, start..start + size) {
            let data = data.map_err(Error::Read)?;
            for offset in data.clone().step_by(EXTENT_BYTES) {
                let length =
                    usize::try_from(data.end - offset).map_or(EXTENT_BYTES, |rest| rest.min(EXTENT_BYTES));
                let part = &mut self.extent[..length];
                self.blob.read_exact_at(part, offset).map_err(Error::Read)?;
                self.data.fill(base, offset - start..offset - start + length as u64, &mut &*part)?;
            }
        }
        Ok(new_block)
    }
}
