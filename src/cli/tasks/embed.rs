//! `zmlc embed`.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use zmlc_media::{Image, ImageEmbedder};
use zmlc_runtime::{Array, Weights, shape, weights::internal::file};
use zmlc_text::Embedder;

use super::{
    Model,
    each::{self, Tally, Texts, together},
    lines::lines,
    rows::{Format, Rows},
    takes_images,
};
use crate::cli::compile::same_file;

/// The texts that are held, and sorted by length, at a time.
const WINDOW: usize = 8192;
/// The texts between two reports of progress.
const STRIDE: usize = 256;

/// Give an embedding for each text or image
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc embed minilm.zmlc --json \"first text\" \"second text\"\n  zmlc embed minilm.zmlc --input texts.txt --output vectors.npy\n  zmlc embed dinov2.zmlc cat.jpg dog.png"
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// The texts, each cut with a warning at the model's maximum length, or image files. - is standard input: a text on each line, or one image
    #[arg(required_unless_present = "input", conflicts_with = "input", value_name = "TEXT")]
    texts: Vec<String>,
    /// A file with a text, or an image's path, on each line; - is standard input
    #[arg(short, long, value_name = "TEXTS")]
    input: Option<PathBuf>,
    /// A .npy file, or a .jsonl file with an array on each line; - is JSON Lines on standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print one JSON array of arrays, instead of a line of numbers for each text
    #[arg(long, conflicts_with = "output")]
    json: bool,
    /// Put the model's prompt of this name before each text, such as query; "" is none. The default is the model's
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// The inputs are image files, for a model that also takes texts
    #[arg(long)]
    images: bool,
}

fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

impl Args {
    fn reads_stdin(&self) -> bool {
        self.input.as_deref().is_some_and(is_dash) || self.texts.iter().any(|text| text == "-")
    }

    fn inputs(&self, are_images: bool) -> Result<Texts<'_>> {
        Ok(match &self.input {
            Some(path) if is_dash(path) => Box::new(lines(io::stdin(), "standard input".into())),
            Some(path) => {
                let file =
                    File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                Box::new(lines(file, path.display().to_string()))
            }
            None if are_images => Box::new(self.texts.iter().cloned().map(Ok)),
            None => each::texts(&self.texts),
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
    let (format, model) = (args.format()?, args.model.load(args.reads_stdin())?);
    let (are_images, has) = (args.images || takes_images(&model, "embed"), |entry| {
        model.artifact().entry(entry).is_ok()
    });
    ensure!(
        has("embed") || !has("classify"),
        "the artifact is not an embedding model, but a classifier\n  help: compile the model with --embed"
    );
    let (inputs, mut tally) = (args.inputs(are_images)?, Tally::default());
    if are_images {
        ensure!(args.prompt_name.is_none(), "--prompt-name does not apply to an image model");
        let embedder = ImageEmbedder::new(&model)?;
        output(args, format, embedder.dimension(), |rows| {
            embed_images(&embedder, inputs, rows, &mut tally)
        })?;
        return tally.finish();
    }
    let mut embedder = Embedder::new(&model)?;
    if let Some(name) = &args.prompt_name {
        embedder = embedder.with_prompt(Some(name.as_str()).filter(|name| !name.is_empty()))?;
    }
    output(args, format, embedder.dimension(), |rows| embed_texts(&embedder, inputs, rows))
}

/// Sends the rows that `fill` adds to where they are wanted.
fn output(
    args: &Args,
    format: Format,
    dimension: usize,
    fill: impl FnOnce(&mut Rows<'_>) -> Result<()>,
) -> Result<()> {
    let write = |out: &mut dyn Write| {
        let mut rows = Rows::new(out, format, dimension);
        fill(&mut rows)?;
        anyhow::Ok(rows.finish()?)
    };
    let Some(path) = args.output.as_deref().filter(|path| !is_dash(path)) else {
        return write(&mut io::stdout()).map(drop);
    };
    // The file appears whole or not at all, and an array's header needs the number of rows.
    let failed = || format!("cannot write {}", path.display());
    let spool = tempfile::tempfile_in(file::folder_of(path)).with_context(failed)?;
    let rows = write(&mut &spool)?;
    let (bytes, _) = file::map_open(&spool).with_context(failed)?;
    match format {
        Format::Bytes => {
            let array = Array::from_bytes(shape![rows, dimension; f32], bytes)?;
            Weights::from_arrays([("embeddings", array)]).save(path)?;
        }
        _ => file::replace(path, |out| out.write_all(&bytes)).with_context(failed)?,
    }
    tracing::info!("wrote {} ({rows} embeddings)", path.display());
    Ok(())
}

fn embed_texts(embedder: &Embedder, texts: Texts<'_>, rows: &mut Rows<'_>) -> Result<()> {
    let mut texts = texts.zip(1..).peekable();
    while texts.peek().is_some() {
        let encode = |(text, number): (Result<String>, usize)| {
            let encoded =
                embedder.tokenize(&text?).with_context(|| format!("cannot embed text {number}"))?;
            encoded.warn_if_cut(format_args!("text {number}"));
            Ok(encoded.ids().to_vec())
        };
        let window: Vec<Vec<u32>> =
            texts.by_ref().take(WINDOW).map(encode).collect::<Result<_>>()?;
        let (mut order, mut vectors) = (Vec::from_iter(0..window.len()), vec![None; window.len()]);
        order.sort_by_key(|&index| std::cmp::Reverse(window[index].len()));
        for part in order.chunks(STRIDE) {
            let done =
                embedder.embed_ids(&Vec::from_iter(part.iter().map(|&index| &window[index])))?;
            part.iter().zip(done).for_each(|(&index, vector)| vectors[index] = Some(vector));
            rows.progress.add(part.len());
        }
        rows.add(&vectors)?;
    }
    Ok(())
}

fn embed_images(
    embedder: &ImageEmbedder,
    names: Texts<'_>,
    rows: &mut Rows<'_>,
    tally: &mut Tally,
) -> Result<()> {
    let mut names = names.peekable();
    while names.peek().is_some() {
        let images = names
            .by_ref()
            .take(embedder.largest_batch())
            .map(|name| Ok(Image::open(each::path(name?))?));
        let vectors = together(images.collect(), |images| Ok(embedder.embed(images)?));
        rows.progress.add(vectors.len());
        rows.add(&Vec::from_iter(vectors.into_iter().map(|vector| tally.count(vector).ok())))?;
    }
    Ok(())
}
