//! Carries an upper's pieces from a parser process to its caller.

use std::fs::File;
use std::io::{self, Read, Write};

use smolder_confine::Output;
use smolder_proto::{Frames, Piece};

/// How much is written or read at a time.
const BUFFER_BYTES: usize = 256 << 10;

/// Writes `pieces` to the pipe of a parser process.
pub fn write_pieces(pieces: impl Iterator<Item = io::Result<Piece>>, mut pipe: &File) -> io::Result<()> {
    let mut frames = Vec::new();
    for piece in pieces {
        smolder_proto::encode(&piece?, &mut frames).map_err(io::Error::other)?;
        if frames.len() >= BUFFER_BYTES {
            pipe.write_all(&frames)?;
            frames.clear();
        }
    }
    pipe.write_all(&frames)
}

/// Returns the pieces that a parser process writes with [`write_pieces`], followed by the parser's error if it fails.
pub fn read_pieces(mut output: Output) -> impl Iterator<Item = io::Result<Piece>> + Send {
    let mut frames = Frames::default();
    let mut next_piece = move || loop {
        if let Some(piece) = frames.take().map_err(io::Error::other)? {
            return Ok(Some(piece));
        }
        if output.by_ref().take(BUFFER_BYTES as u64).read_to_end(frames.receive_buffer())? == 0 {
            return Ok(None);
        }
    };
    std::iter::from_fn(move || next_piece().transpose())
}
