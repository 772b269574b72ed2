//! Converts one directory to a blob.

use std::fs::File;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_confine::{Access, Fd};
use smolder_erofs::Limits;
use smolder_proto::{Entry, Piece, piece};
use smolder_upper::Pieces;

use crate::delta::is_dir;
use crate::xattrs;

/// What a directory is, which decides what its blob leaves out.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LayerKind {
    /// A lower directory of an overlay, or a filesystem that holds an image.
    Lower,
    /// The lower directory that Docker makes anew for each container.
    DockerInit,
    /// A whole tree that a snapshotter has copied from an image.
    Copy,
    /// A whole tree of the user's.
    Borrowed,
}

impl LayerKind {
    /// Writes the blob of `dir` to the empty file `output`.
    pub fn convert(self, dir: &Path, output: &File, limits: Limits) -> io::Result<()> {
        let arguments = (self, Fd::open(dir)?, Fd::of(output)?, limits);
        let convert = |(kind, dir, output, limits): (Self, Fd, Fd, Limits)| {
            let pieces = Pieces::open(&[dir.path()])?.map(|piece| piece.map(|piece| kind.normalize(piece)));
            Ok(smolder_erofs::layer_from_upper(pieces, &output, limits).map(drop)?)
        };
        // Docker creates its layer itself, so that is not hostile input. A parser process for it would slow every start.
        if self == Self::DockerInit {
            convert(arguments)
        } else {
            smolder_confine::run(Access::ReadDirectories, arguments, convert)
        }
    }

    fn normalize(self, mut piece: Piece) -> Piece {
        if let Some(piece::Kind::Entry(entry)) = &mut piece.kind {
            if self == Self::Borrowed {
                xattrs::hide_trusted(entry);
            }
            xattrs::for_guest(entry);
            if self.has_time_of_unpacking(entry) {
                (entry.mtime_seconds, entry.mtime_nanos) = (0, 0);
            }
        }
        piece
    }

    /// Returns whether the entry's time only says when the directory was made. Such times would keep equal layers from being one blob.
    fn has_time_of_unpacking(self, entry: &Entry) -> bool {
        match self {
            Self::Lower | Self::Borrowed => entry.depth == 0,
            Self::Copy => is_dir(entry),
            Self::DockerInit => true,
        }
    }
}
