//! `zmlc detect`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use zmlc_media::{Detection, Detector, Image};
use zmlc_runtime::shapes::Escaped;

use super::{
    Model,
    each::{self, Report},
};

/// Find objects in images, each with its score, its box and its label
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc detect detr.zmlc street.jpg --threshold 0.9")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// Image files; - is standard input
    #[arg(required = true, value_name = "IMAGE")]
    files: Vec<PathBuf>,
    /// Leave out objects whose score is not above this
    #[arg(long, value_name = "SCORE", default_value_t = 0.5)]
    threshold: f32,
    /// Print one JSON array, with an object for each file
    #[arg(long)]
    json: bool,
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    ensure!(
        (0.0..=1.0).contains(&args.threshold),
        "--threshold is {}, but must be from 0 to 1",
        args.threshold
    );
    let detector =
        Detector::new(&args.model.load(args.files.iter().any(|it| it.as_os_str() == "-"))?)?;
    let line = |Detection { label, score, edges: [left, top, right, bottom], .. }: &Detection| {
        format!("{score:.4}  {left:.0} {top:.0} {right:.0} {bottom:.0}  {}", Escaped(label))
    };
    let mut report = Report::new(args.json, args.files.len() > 1);
    for file in &args.files {
        let found = Image::open(each::path(file))
            .and_then(|it| detector.detect(&it, args.threshold))
            .map_err(Into::into);
        report.add(
            &file.to_string_lossy(),
            found.map(|it| (json!({ "objects": it }), it.iter().map(line).collect())),
        )?;
    }
    report.finish()
}
