//! Checkpoints of random pages.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use crate::{Pull, Pushed, Repository, Summary, push};

pub const PAGE: usize = 4096;

/// The head of a checkpoint, and for each file the pages that are not zeros, by their offsets.
#[derive(Clone, PartialEq)]
pub struct Model {
    pub head: Vec<u8>,
    pub files: Vec<BTreeMap<u64, Vec<u8>>>,
}

pub fn random_bytes(random: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(..)).take(length).collect()
}

impl Model {
    /// Makes a file with `runs` runs of pages in 1 GiB, an empty file, and a file with a page on each side of 128 MiB.
    pub fn random(random: &mut fastrand::Rng, runs: usize) -> Self {
        let mut pages = Vec::new();
        for _ in 0..runs {
            let first = random.u64(..1 << 18);
            pages.extend(first..first + random.u64(1..20));
        }
        let files = [pages, Vec::new(), vec![(1 << 15) - 1, 1 << 15]].map(|pages| {
            pages.into_iter().map(|page| (page * PAGE as u64, random_bytes(random, PAGE))).collect()
        });
        Self { head: random_bytes(random, 70_000), files: files.into() }
    }

    pub async fn push(&self, repository: &Repository, name: &str) -> io::Result<Pushed> {
        let model = self.clone();
        let summary =
            Summary { name: name.into(), sandbox: hex::encode(&self.head[..8]), ..Summary::default() };
        let source = move |sink: &mut dyn smolder_vm_snapshot::archive::Sink| {
            sink.head(&model.head, u64::MAX)?;
            for file in &model.files {
                let pages: Vec<_> = file.iter().collect();
                for run in pages.chunk_by(|a, b| a.0 + PAGE as u64 == *b.0) {
                    sink.run(*run[0].0, &run.iter().flat_map(|page| page.1.clone()).collect::<Vec<_>>())?;
                }
                sink.end_file()?;
            }
            Ok(())
        };
        push(repository, summary, source, |_, _| {}).await
    }

    /// Pulls a checkpoint through `dir`, and fails unless the pull succeeds. Panics if it differs from this model.
    pub async fn check_through(&self, repository: &Repository, name: &str, dir: &Path) -> io::Result<()> {
        let pull = Pull::start(repository, name, dir.into()).await?;
        pull.finish(1 << 30, |_, _| Ok(())).await?;
        let mut frame = Vec::new();
        pull.frame().read_to_end(&mut frame)?;
        let (head, mut rest) = frame.split_at(self.head.len());
        let mut take = |length: usize| rest.split_off(..length);
        let number = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().unwrap());
        let (mut files, mut file) = (Vec::new(), BTreeMap::new());
        while let Some(length) = take(8).map(number) {
            if length == 0 {
                files.push(std::mem::take(&mut file));
                continue;
            }
            let pages = take(length.try_into().unwrap()).unwrap().chunks(PAGE).map(Vec::from);
            file.extend((number(take(8).unwrap())..).step_by(PAGE).zip(pages));
        }
        assert!(*self == Self { head: head.into(), files }, "{name} has other contents");
        Ok(())
    }

    pub async fn check(&self, repository: &Repository, name: &str) -> io::Result<()> {
        self.check_through(repository, name, tempfile::tempdir()?.path()).await
    }
}
