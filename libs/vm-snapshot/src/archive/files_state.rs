//! A [files-only state](crate::state_record) as a frame, for the bucket. The frame has a [`Header`] in JSON, and then the runs of each
//! archive, as an export has them.

use std::fs::File;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use smolder_config::Config;

use super::export::{Sink, data_ranges, send_ranges};
use super::format::{MAX_HEADER_BYTES, damaged, read_part, write_part};
use super::unpacker::Unpacker;
use crate::checkpoint::Checkpoint;
use crate::files::archive_name;
use crate::pod_state::PodState;
use crate::state_record::FilesRecord;

#[derive(Serialize, Deserialize)]
struct Header {
    record: FilesRecord,
    /// The length of each archive.
    archive_bytes: Vec<u64>,
}

impl Header {
    fn is_in_range(&self) -> bool {
        let pod = &self.record.pod;
        pod.containers.is_empty()
            && pod.archives <= PodState::MAX_ARCHIVES
            && self.archive_bytes.len() == pod.archives as usize
            && self.archive_bytes.iter().all(|&bytes| bytes <= smolder_store::disk::MAX_BYTES)
    }
}

/// Passes the frame of a files-only state to `sink`.
pub fn send_files_state(state: &Checkpoint, sink: &mut dyn Sink) -> io::Result<()> {
    let record = FilesRecord::read(&state.files.0)?;
    let open = |number| File::open(state.files.path(&archive_name(number)));
    let archives = (0..record.pod.archives).map(open).collect::<io::Result<Vec<_>>>()?;
    let archive_bytes =
        archives.iter().map(|file| Ok(file.metadata()?.len())).collect::<io::Result<Vec<_>>>()?;
    let page_bytes = archive_bytes.iter().sum();
    let mut head = Vec::new();
    write_part(&mut head, &serde_json::to_vec(&Header { record, archive_bytes })?)?;
    sink.head(&head, page_bytes)?;
    archives.iter().try_for_each(|archive| send_ranges(archive, &data_ranges(archive)?, sink))
}

/// The frame of a files-only state, which is not trusted. Its header has been read.
pub struct FilesReader<F> {
    header: Header,
    frame: F,
}

impl<F: Read> FilesReader<F> {
    /// Reads the header. Returns `None` if the frame is not that of a files-only state.
    pub fn from_frame(mut frame: F) -> io::Result<Option<Self>> {
        match serde_json::from_slice::<Header>(&read_part(&mut frame, MAX_HEADER_BYTES)?) {
            Ok(header) if header.is_in_range() => Ok(Some(Self { header, frame })),
            Ok(_) => Err(damaged("its header is out of range")),
            Err(_) => Ok(None),
        }
    }

    /// Reads the rest of the frame into `temporary`.
    pub fn unpack(self, temporary: &Checkpoint, config: &Config) -> io::Result<()> {
        let Header { record, archive_bytes } = self.header;
        let page_bytes = archive_bytes.iter().sum();
        let mut unpacker = Unpacker::new(self.frame, temporary.files.dir(), config, page_bytes, |_, _| {});
        for (number, length) in (0..).zip(archive_bytes) {
            unpacker.unpack_readonly_file(&archive_name(number), length)?;
        }
        unpacker.finish()?;
        record.write(&temporary.files.0)
    }
}
