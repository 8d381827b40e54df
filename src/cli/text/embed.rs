//! `zmlc embed`.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use zmlc_runtime::{Array, Weights, shape, weights::internal::file};
use zmlc_text::Embedder;

use super::{Model, lines::lines};
use crate::cli::compile::same_file;

/// The texts that are held, and sorted by length, at a time.
const WINDOW: usize = 8192;
/// The texts between two reports of progress.
const STRIDE: usize = 256;

/// Give an embedding for each text
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc embed minilm.zmlc --json \"first text\" \"second text\"\n  zmlc embed minilm.zmlc --input texts.txt --output vectors.npy"
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// The texts; each is cut at the model's maximum length. - stands for the lines of standard input
    #[arg(required_unless_present = "input", conflicts_with = "input", value_name = "TEXT")]
    texts: Vec<String>,
    /// A file with a text on each line; - is standard input
    #[arg(short, long, value_name = "TEXTS")]
    input: Option<PathBuf>,
    /// A .npy file, or a .jsonl file with an array on each line; - is JSON Lines on standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print one JSON array of arrays, instead of a line of numbers for each text
    #[arg(long, conflicts_with = "output")]
    json: bool,
}

type Texts<'a> = Box<dyn Iterator<Item = Result<String>> + 'a>;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Numbers,
    Json,
    JsonLines,
    Bytes,
}

fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

impl Args {
    fn reads_stdin(&self) -> bool {
        self.input.as_deref().is_some_and(is_dash) || self.texts.iter().any(|text| text == "-")
    }

    fn texts(&self) -> Result<Texts<'_>> {
        let stdin = || Box::new(lines(io::stdin(), "standard input".into()));
        Ok(match &self.input {
            Some(path) if is_dash(path) => stdin(),
            Some(path) => {
                let file =
                    File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                Box::new(lines(file, path.display().to_string()))
            }
            None => Box::new(self.texts.iter().flat_map(move |text| -> Texts<'_> {
                if text == "-" { stdin() } else { Box::new([Ok(text.clone())].into_iter()) }
            })),
        })
    }

    fn format(&self) -> Result<Format> {
        let Some(path) = &self.output else {
            return Ok(if self.json { Format::Json } else { Format::Numbers });
        };
        for input in self.input.iter().chain([&self.model.file]) {
            ensure!(!same_file(input, path), "the output {} is also an input", path.display());
        }
        ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") => Ok(Format::Bytes),
            Some("jsonl" | "ndjson") => Ok(Format::JsonLines),
            _ if is_dash(path) => Ok(Format::JsonLines),
            _ => bail!("the output {} must end in .npy or .jsonl", path.display()),
        }
    }
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let (format, texts) = (args.format()?, args.texts()?);
    let embedder = Embedder::new(&args.model.load(args.reads_stdin())?)?;
    let Some(path) = args.output.as_deref().filter(|path| !is_dash(path)) else {
        return embed(&embedder, texts, format, io::stdout()).map(drop);
    };
    // The file appears whole or not at all, and an array's header needs the number of rows.
    let failed = || format!("cannot write {}", path.display());
    let spool = tempfile::tempfile_in(file::folder_of(path)).with_context(failed)?;
    let rows = embed(&embedder, texts, format, &spool)?;
    let (bytes, _) = file::map_open(&spool).with_context(failed)?;
    match format {
        Format::Bytes => {
            let array = Array::from_bytes(shape![rows, embedder.dimension(); f32], bytes)?;
            Weights::from_arrays([("embeddings", array)]).save(path)?;
        }
        _ => file::replace(path, |out| out.write_all(&bytes)).with_context(failed)?,
    }
    tracing::info!("wrote {} ({rows} embeddings)", path.display());
    Ok(())
}

/// Writes an embedding for each text, in order, and counts them.
fn embed(
    embedder: &Embedder,
    mut texts: Texts<'_>,
    format: Format,
    out: impl Write,
) -> Result<usize> {
    let (mut out, mut rows, mut progress) = (BufWriter::new(out), 0, Progress::new());
    loop {
        let encode = |(index, text): (usize, Result<String>)| {
            embedder
                .encode(&text?)
                .with_context(|| format!("cannot embed text {}", rows + index + 1))
        };
        let window: Vec<Vec<u32>> =
            texts.by_ref().take(WINDOW).enumerate().map(encode).collect::<Result<_>>()?;
        let (mut order, mut vectors) =
            (Vec::from_iter(0..window.len()), vec![Vec::new(); window.len()]);
        order.sort_by_key(|&index| std::cmp::Reverse(window[index].len()));
        for part in order.chunks(STRIDE) {
            let done =
                embedder.embed_ids(&Vec::from_iter(part.iter().map(|&index| &window[index])))?;
            part.iter().zip(done).for_each(|(&index, vector)| vectors[index] = vector);
            progress.add(part.len());
        }
        progress.bar.suspend(|| {
            for vector in &vectors {
                write_row(&mut out, format, vector, rows)?;
                rows += 1;
            }
            if format == Format::Json && window.len() < WINDOW {
                writeln!(out, "{}]", if rows == 0 { "[" } else { "" })?;
            }
            out.flush()
        })?;
        if window.len() < WINDOW {
            progress.bar.finish_and_clear();
            return Ok(rows);
        }
    }
}

fn write_row(out: &mut impl Write, format: Format, vector: &[f32], index: usize) -> io::Result<()> {
    match format {
        Format::Numbers => {
            writeln!(out, "{}", Vec::from_iter(vector.iter().map(f32::to_string)).join(" "))
        }
        Format::Json => {
            write!(out, "{}{}", if index == 0 { "[" } else { "," }, serde_json::to_string(vector)?)
        }
        Format::JsonLines => writeln!(out, "{}", serde_json::to_string(vector)?),
        Format::Bytes => vector.iter().try_for_each(|value| out.write_all(&value.to_le_bytes())),
    }
}

/// A running count on a terminal, and a line now and then anywhere else.
struct Progress {
    bar: ProgressBar,
    reported: Instant,
}

impl Progress {
    fn new() -> Progress {
        let style = ProgressStyle::with_template("embedded {human_pos} texts in {elapsed}");
        let bar = ProgressBar::no_length()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Progress { bar, reported: Instant::now() }
    }

    fn add(&mut self, texts: usize) {
        self.bar.inc(texts as u64);
        if self.bar.is_hidden() && self.reported.elapsed() >= Duration::from_secs(5) {
            tracing::info!("embedded {} texts", self.bar.position());
            self.reported = Instant::now();
        }
    }
}
