//! Three threads on one stream: one reads it, one inspects it, and the caller's consumes it.
//!
//! The consumer sees just what it would have read itself, an error included, and in the same order. If it
//! stops early the other two end, since nobody takes their chunks. A panic in either reaches the caller.

use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

const CHUNK: usize = 256 << 10;
/// The chunks that may wait before each stage, which is what bounds the memory.
const WAITING: usize = 8;

pub fn run<T>(
    mut source: impl Read + Send,
    mut inspect: impl FnMut(&[u8]) + Send,
    consume: impl FnOnce(Chunks) -> T,
) -> T {
    let (to_inspect, read) = mpsc::sync_channel::<io::Result<Vec<u8>>>(WAITING);
    let (to_consume, inspected) = mpsc::sync_channel(WAITING);
    let (to_reuse, used) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            loop {
                let mut chunk = used.try_recv().unwrap_or_default();
                let outcome = fill(&mut chunk, &mut source);
                let is_last = chunk.len() < CHUNK;
                to_inspect.send(Ok(chunk)).ok()?;
                if is_last {
                    return outcome.err().and_then(|error| to_inspect.send(Err(error)).ok());
                }
            }
        });
        scope.spawn(move || {
            for chunk in read {
                inspect(chunk.as_deref().unwrap_or_default());
                if to_consume.send(chunk).is_err() {
                    break;
                }
            }
        });
        consume(Chunks { current: Cursor::default(), inspected, to_reuse })
    })
}

/// Leaves `chunk` short only at the end of `source`, or with what came before an error.
fn fill(chunk: &mut Vec<u8>, source: &mut impl Read) -> io::Result<()> {
    chunk.resize(CHUNK, 0);
    let mut filled = 0;
    let outcome = loop {
        match source.read(&mut chunk[filled..]) {
            Ok(length) if length == 0 || filled + length == CHUNK => {
                filled += length;
                break Ok(());
            }
            Ok(length) => filled += length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => break Err(error),
        }
    };
    chunk.truncate(filled);
    outcome
}

pub struct Chunks {
    current: Cursor<Vec<u8>>,
    inspected: Receiver<io::Result<Vec<u8>>>,
    to_reuse: Sender<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Ok(next) = self.inspected.recv() else { return Ok(0) };
            let used = std::mem::replace(&mut self.current, Cursor::new(next?));
            // The reader ends first, and then has no use for it.
            self.to_reuse.send(used.into_inner()).ok();
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Failing(fn() -> io::Error);

    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0())
        }
    }

    const LENGTHS: [usize; 6] = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 40 * CHUNK + 7];

    fn numbered(length: usize) -> Vec<u8> {
        (0_u32..).flat_map(u32::to_le_bytes).take(length).collect()
    }

    fn drain(mut chunks: Chunks) -> (Vec<u8>, io::Result<usize>) {
        let mut bytes = Vec::new();
        let outcome = chunks.read_to_end(&mut bytes);
        (bytes, outcome)
    }

    #[test]
    fn both_later_stages_get_every_byte_in_order() {
        for bytes in LENGTHS.map(numbered) {
            let ((first, rest), mut seen) = (bytes.split_at(bytes.len() / 3), Vec::new());
            let (consumed, outcome) = run(first.chain(rest), |chunk| seen.extend_from_slice(chunk), drain);
            assert_eq!(outcome.unwrap(), bytes.len());
            assert!(consumed == bytes && seen == bytes);
        }
    }

    #[test]
    fn an_error_in_reading_comes_after_all_that_was_read_before_it() {
        for bytes in LENGTHS.map(numbered) {
            let source = bytes.chain(Failing(|| ErrorKind::UnexpectedEof.into()));
            let (consumed, outcome) = run(source, |_| {}, drain);
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::UnexpectedEof);
            assert!(consumed == bytes);
        }
    }

    #[test]
    fn a_consumer_that_gives_up_ends_an_endless_source_that_is_not_far_ahead() {
        let mut source = io::repeat(1).take(u64::MAX);
        run(&mut source, |_| {}, |mut chunks| chunks.read_exact(&mut [0])).unwrap();
        assert!(u64::MAX - source.limit() <= ((2 * WAITING + 3) * CHUNK) as u64);
    }

    #[test]
    #[should_panic = "a scoped thread panicked"]
    fn a_panic_in_reading_is_not_taken_for_the_end() {
        drop(run(Failing(|| panic!()), |_| {}, drain));
    }

    #[test]
    #[should_panic = "a scoped thread panicked"]
    fn nor_is_one_in_inspecting() {
        drop(run(io::repeat(1), |_| panic!(), drain));
    }
}
