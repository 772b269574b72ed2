//! Runs three threads on one stream: one reads the stream, one inspects it, and the caller's consumes it.
//!
//! The consumer sees exactly what it would have read itself, in the same order, including an error. If the
//! consumer stops early, the other two threads end, since nobody takes their chunks. A panic in either of
//! those threads reaches the caller.

use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;

const CHUNK_BYTES: usize = 256 << 10;
/// How many chunks may wait before each stage. This bounds the memory that the pipeline uses.
const MAX_QUEUED_CHUNKS: usize = 8;

type Chunk = io::Result<Vec<u8>>;

/// Passes every byte of `source` to `inspect` and then to `consume`, and returns the result of `consume`.
pub fn run<T>(
    source: impl Read + Send,
    inspect: impl FnMut(&[u8]) + Send,
    consume: impl FnOnce(ChunkReader) -> T,
) -> T {
    let (read_sender, read_receiver) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
    let (inspected_sender, inspected) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
    let (recycle, recycled) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || read_stage(source, &recycled, &read_sender));
        scope.spawn(move || inspect_stage(inspect, read_receiver, &inspected_sender));
        consume(ChunkReader { current: Cursor::default(), inspected, recycle })
    })
}

/// Reads `source` into chunks, reusing the buffers from `recycled`. An error follows the data that preceded
/// it.
fn read_stage(mut source: impl Read, recycled: &Receiver<Vec<u8>>, output: &SyncSender<Chunk>) {
    loop {
        let mut chunk = recycled.try_recv().unwrap_or_default();
        let result = fill(&mut chunk, &mut source);
        let is_last = chunk.len() < CHUNK_BYTES;
        if output.send(Ok(chunk)).is_err() {
            return;
        }
        if let Err(error) = result {
            // Sending fails only if the consumer has stopped, and then nobody needs the error.
            output.send(Err(error)).ok();
        }
        if is_last {
            return;
        }
    }
}

/// Shows each chunk to `inspect`, and passes the chunk on.
fn inspect_stage(mut inspect: impl FnMut(&[u8]), input: Receiver<Chunk>, output: &SyncSender<Chunk>) {
    for chunk in input {
        inspect(chunk.as_deref().unwrap_or_default());
        if output.send(chunk).is_err() {
            return;
        }
    }
}

/// Fills `chunk` from `source`. The chunk is short only at the end of `source` or after an error.
fn fill(chunk: &mut Vec<u8>, source: &mut impl Read) -> io::Result<()> {
    chunk.resize(CHUNK_BYTES, 0);
    let mut filled = 0;
    let mut result = Ok(());
    while filled < CHUNK_BYTES && result.is_ok() {
        match source.read(&mut chunk[filled..]) {
            Ok(0) => break,
            Ok(length) => filled += length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => result = Err(error),
        }
    }
    chunk.truncate(filled);
    result
}

/// The consumer's end of the pipeline.
pub struct ChunkReader {
    current: Cursor<Vec<u8>>,
    inspected: Receiver<Chunk>,
    /// Returns consumed buffers to the reading thread.
    recycle: Sender<Vec<u8>>,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Ok(next) = self.inspected.recv() else { return Ok(0) };
            let used = std::mem::replace(&mut self.current, Cursor::new(next?));
            // Sending fails once the reading thread has ended, and then nobody needs the buffer.
            self.recycle.send(used.into_inner()).ok();
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct FailingReader(fn() -> io::Error);

    impl Read for FailingReader {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0())
        }
    }

    const LENGTHS: [usize; 6] = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 40 * CHUNK_BYTES + 7];

    /// Returns bytes that count upward, so that a misplaced chunk is noticed.
    fn numbered(length: usize) -> Vec<u8> {
        (0_u32..).flat_map(u32::to_le_bytes).take(length).collect()
    }

    fn drain(mut chunks: ChunkReader) -> (Vec<u8>, io::Result<usize>) {
        let mut bytes = Vec::new();
        let result = chunks.read_to_end(&mut bytes);
        (bytes, result)
    }

    #[test]
    fn both_later_stages_get_every_byte_in_order() {
        for bytes in LENGTHS.map(numbered) {
            let (first, rest) = bytes.split_at(bytes.len() / 3);
            let mut seen = Vec::new();
            let (consumed, result) = run(first.chain(rest), |chunk| seen.extend_from_slice(chunk), drain);
            assert_eq!(result.unwrap(), bytes.len());
            assert!(consumed == bytes && seen == bytes);
        }
    }

    #[test]
    fn an_error_in_reading_comes_after_all_that_was_read_before_it() {
        for bytes in LENGTHS.map(numbered) {
            let source = bytes.chain(FailingReader(|| ErrorKind::UnexpectedEof.into()));
            let (consumed, result) = run(source, |_| {}, drain);
            assert_eq!(result.unwrap_err().kind(), ErrorKind::UnexpectedEof);
            assert!(consumed == bytes);
        }
    }

    #[test]
    fn an_endless_source_stops_soon_after_the_consumer_does() {
        let mut source = io::repeat(1).take(u64::MAX);
        run(&mut source, |_| {}, |mut chunks| chunks.read_exact(&mut [0])).unwrap();
        assert!(u64::MAX - source.limit() <= ((2 * MAX_QUEUED_CHUNKS + 3) * CHUNK_BYTES) as u64);
    }

    #[test]
    #[should_panic = "a scoped thread panicked"]
    fn a_panic_in_reading_is_not_taken_for_the_end() {
        drop(run(FailingReader(|| panic!()), |_| {}, drain));
    }

    #[test]
    #[should_panic = "a scoped thread panicked"]
    fn a_panic_in_inspecting_is_not_taken_for_the_end() {
        drop(run(io::repeat(1), |_| panic!(), drain));
    }
}
