//! `smolder verify`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use smolder_store::integrity::{Depth, Finding};
use smolder_store::layout::store::{BLOBS, IMAGE_DISK, IMAGES};

use crate::output::{self, report};
use crate::sandboxes::Place;

fn check(path: &Path, record: bool) -> io::Result<&'static str> {
    let file = File::open(path)?;
    Ok(match smolder_store::integrity::check(&file, Depth::Whole)? {
        Finding::Sound => "sound",
        Finding::Changed => "changed",
        Finding::Unrecorded if !record => "unrecorded",
        Finding::Unrecorded => {
            smolder_store::integrity::record(&file).and_then(|()| smolder_store::integrity::protect(path))?;
            file.sync_all()?;
            if smolder_store::integrity::check(&file, Depth::Quick)? == Finding::Sound {
                "recorded"
            } else {
                "unrecorded"
            }
        }
    })
}

pub fn run(at: &Place, record: bool) -> Result<ExitCode> {
    let list = |name| {
        fs::read_dir(at.config.root.join(name))?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()
    };
    let listed = || {
        io::Result::Ok(
            [list(BLOBS)?, list(IMAGES)?.iter().map(|image| image.join(IMAGE_DISK)).collect()].concat(),
        )
    };
    let mut paths = listed().with_context(|| format!("cannot read {}", at.config.root.display()))?;
    paths.sort();
    let mut found = Vec::new();
    for path in paths {
        match check(&path, record) {
            // It has been removed meanwhile, or is still being made.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                output::remark(format_args!("{}: {error}", path.display()));
                found.push((path, "unreadable"));
            }
            Ok(state) => found.push((path, state)),
        }
    }
    let count = |wanted: &str| found.iter().filter(|(_, state)| *state == wanted).count();
    let objects: Vec<_> = found.iter().map(|(path, state)| json!({"path": path, "state": state})).collect();
    let others = found
        .iter()
        .filter(|(_, state)| *state != "sound")
        .map(|(path, state)| format!("{state:<10} {}", path.display()));
    let sound = count("sound") + count("recorded");
    report(at.json, json!(objects), others.chain([format!("{sound} of {} files are sound", found.len())]))?;
    if count("changed") > 0 {
        output::remark(
            "remove the images that have these layers, with their containers and checkpoints, and pull them again",
        );
    }
    Ok(ExitCode::from(u8::from(sound < found.len())))
}
