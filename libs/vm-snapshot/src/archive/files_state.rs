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

#[cfg(test)]
mod tests {
    use std::fs;

    use smolder_config::{MIB, Size};
    use smolder_store::layout::snapshot::JOURNAL;

    use super::*;
    use crate::archive::export::FrameSink;
    use crate::pod_files::{FileList, FileSource, ListedContainer};
    use crate::{Image, Name, StateDir};

    /// Leaves the files of a pod that has crashed in the middle of a commit, and that has lost an emptyDir.
    fn crashed_pod(config: &Config) -> StateDir {
        let dir = StateDir::new(config, Name::parse("team/agent").unwrap());
        let files = dir.files();
        files.reset(&["app".into()]).unwrap();
        fs::write(files.journal_dir("app").join(JOURNAL), [7; 5000]).unwrap();
        let container = |name: &str| ListedContainer {
            name: name.into(),
            image: Image::default(),
            disk_sha256: None,
            disk: None,
            journal: None,
            image_volumes: Vec::new(),
        };
        let empty_dirs =
            vec![("gone".into(), FileSource::Directory(config.root.join("pods/uid/volumes/plugin/gone")))];
        files
            .write_list(&FileList::new("pod".into(), vec![container("app"), container("idle")], empty_dirs))
            .unwrap();
        dir
    }

    fn unpack(frame: &[u8], config: &Config) -> io::Result<Checkpoint> {
        let temporary = Checkpoint::create_temporary(config.root.join("fetched"))?;
        let reader = FilesReader::from_frame(frame)?.ok_or(io::ErrorKind::InvalidData)?;
        reader.unpack(&temporary, config).map(|()| temporary)
    }

    #[test]
    fn the_files_of_a_crashed_pod_arrive_whole_and_a_short_frame_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let config = Config { root: root.path().into(), reserve: Size(MIB), ..Config::default() };
        let dir = crashed_pod(&config);
        assert_eq!(StateDir::unsettled(&config).unwrap().len(), 1);
        dir.settle_unless_locked().unwrap();
        assert!(!dir.is_unsettled());
        let mut frame = Vec::new();
        send_files_state(&dir.open().unwrap(), &mut FrameSink::new(&mut frame, |_, _| {})).unwrap();

        let fetched = unpack(&frame, &config).unwrap();
        let record = FilesRecord::read(&fetched.files.0).unwrap();
        let journals: Vec<_> =
            record.pod.crashed_containers.iter().map(|container| container.journal).collect();
        assert_eq!((journals, record.lost_directories), (vec![Some(0), None], vec!["gone".to_owned()]));
        assert!(
            fs::read(fetched.files.path(&archive_name(0))).unwrap() == [&[7; 5000][..], &[0; 3192]].concat()
        );
        drop(fetched);

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            assert!(unpack(&frame[..random.usize(..frame.len())], &config).is_err());
        }
    }
}
