//! Times Smolder against baselines.
//!
//! `hack/bench` runs `measure` where Smolder is installed, and pipes the results, one line of JSON each, into
//! `report`.

mod api;
mod bare;
mod checkpoints;
mod commands;
mod compression;
mod crowds;
mod figure;
mod footprint;
mod pods;
mod release;
mod remote;
mod report;
mod repository;
mod rules;
mod saves;
mod standby;
mod storage;
mod throughput;
mod timing;
mod unpack;
mod vmm;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use smolder_tests::lab::Lab;
use smolder_tests::sh;

use self::figure::{Figure, Machine, Row};
use self::timing::{collect_times, seconds, time_steps};

/// A table's name, its baseline's name, and the function that measures its rows.
type Table = (&'static str, &'static str, fn() -> Vec<Row>);

const TABLES: &[Table] = &[
    ("unpack", "containerd", unpack::measure),
    ("commands", "runc", commands::measure),
    ("api", "nerdctl, ctr", api::measure),
    ("images", "busybox", commands::images),
    ("throughput", "bare", throughput::measure),
    ("rules", "no rules", rules::measure),
    ("standby", "bare", standby::measure),
    ("packets", "a bare wake", standby::packets),
    ("crowds", "in turn", crowds::measure),
    ("compression", "uncompressed", compression::measure),
    ("checkpoints", "bare", checkpoints::against_bare),
    ("release", "the release", release::measure),
    ("depth", "itself", checkpoints::against_itself),
    ("clones", "a start", checkpoints::clones),
    ("remote", "a pull", remote::measure),
    ("transfers", "", remote::transfers),
    ("storage", "tmpfs", storage::measure),
    ("repository", "the upper", repository::measure),
    ("syncing", "sync=never", saves::against_never),
    ("saves", "a small upper", saves::against_small_uppers),
    ("sizes", "", footprint::sizes),
    ("memory", "", footprint::memory),
    ("freeing", "", footprint::freeing),
    ("pods", "", pods::measure),
    ("sleeps", "", footprint::sleeps),
];

#[derive(Parser)]
enum Command {
    Measure {
        #[arg(value_parser = PossibleValuesParser::new(TABLES.iter().map(|table| table.0)))]
        tables: Vec<String>,
    },
    Report {
        #[arg(long)]
        json: bool,
        #[arg(long)]
        chart: Option<PathBuf>,
    },
}

fn measure(wanted: &[String]) {
    for (table, against, rows) in TABLES.iter().filter(|table| wanted.iter().any(|name| name == table.0)) {
        // These two tables are measured from outside the lab in which Smolder runs.
        let machine = Machine::detect(|script| {
            if matches!(*table, "remote" | "transfers") { Lab::chosen().sh(script) } else { sh(script) }
        });
        for row in rows() {
            println!("{}", serde_json::json!(Figure::new(machine, table, against, row)));
        }
    }
}

/// Prints the results that arrive on stdin, and returns whether every target was met.
fn report(json: bool, chart: Option<PathBuf>) -> io::Result<bool> {
    let mut figures: Vec<Figure> = Vec::new();
    for line in io::stdin().lines() {
        let line = line?;
        let figure = serde_json::from_str(&line)?;
        println!("{}", if json { line } else { report::line(&figure, figures.last()) });
        figures.push(figure);
    }
    chart.map(|file| std::fs::write(file, report::chart(&figures))).transpose()?;
    Ok(figures.iter().all(|figure| figure.is_met))
}

fn main() -> io::Result<ExitCode> {
    let is_met = match Command::parse() {
        Command::Measure { tables } => {
            measure(&tables);
            true
        }
        Command::Report { json, chart } => report(json, chart)?,
    };
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
