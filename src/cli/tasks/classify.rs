//! `zmlc classify`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zmlc_media::{Image, ImageClassifier};
use zmlc_runtime::shapes::Escaped;
use zmlc_text::{Classifier, Label, Tagged};

use super::{
    Model,
    each::{self, Report, together},
    takes_images,
};

/// The texts that are held, and sorted by length, at a time.
const WINDOW: usize = 256;

/// Label images, texts or the tokens of texts
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc classify vit.zmlc cat.jpg dog.png\n  zmlc classify ner.zmlc --entities \"Ada lived in London.\""
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// Image files or texts, as the model takes. - is standard input: one image, or a text on each line
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,
    /// How many labels to give for an image or a whole text; the default is 5
    #[arg(long, value_name = "K")]
    top_k: Option<std::num::NonZeroUsize>,
    /// Join labelled tokens into entities, and leave out the others
    #[arg(long)]
    entities: bool,
    /// Print one JSON array, with an object for each input
    #[arg(long)]
    json: bool,
}

type Outcome = (Value, Vec<String>);

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let reads_stdin = args.inputs.iter().any(|input| input == "-");
    let model = args.model.load(reads_stdin)?;
    let tokens_only = "--entities applies only to a model that labels tokens";
    if takes_images(&model, "classify") {
        ensure!(!args.entities, tokens_only);
        let (classifier, mut report) =
            (ImageClassifier::new(&model)?, Report::new(args.json, args.inputs.len() > 1));
        for names in args.inputs.chunks(classifier.largest_batch()) {
            let images = names.iter().map(|name| Ok(Image::open(each::path(name))?)).collect();
            for (name, labels) in
                names.iter().zip(together(images, |images| Ok(classifier.classify(images)?)))
            {
                report.add(name, labels.map(|labels| args.best(labels)))?;
            }
        }
        return report.finish();
    }

    let (classifier, mut report) =
        (Classifier::new(&model)?, Report::new(args.json, args.inputs.len() > 1 || reads_stdin));
    ensure!(!args.entities || classifier.labels_tokens(), tokens_only);
    ensure!(
        args.top_k.is_none() || !classifier.labels_tokens(),
        "--top-k does not apply to a model that labels tokens"
    );
    let mut texts = each::texts(&args.inputs).zip(1..).peekable();
    while texts.peek().is_some() {
        let (mut names, mut inputs) = (Vec::new(), Vec::new());
        for (text, number) in texts.by_ref().take(WINDOW) {
            names.push(text.as_ref().cloned().unwrap_or_default());
            let input = text.and_then(|text| {
                classifier.encode(&text).with_context(|| format!("cannot classify text {number}"))
            });
            input.iter().for_each(|it| it.warn_if_cut(format_args!("text {number}")));
            inputs.push(input);
        }
        if classifier.labels_tokens() {
            for (text, tokens) in
                names.iter().zip(together(inputs, |inputs| Ok(classifier.tag(inputs)?)))
            {
                report.add(text, tokens.map(|tokens| args.tagged(text, tokens)))?;
            }
        } else {
            for (text, labels) in
                names.iter().zip(together(inputs, |inputs| Ok(classifier.classify(inputs)?)))
            {
                report.add(text, labels.map(|labels| args.best(labels)))?;
            }
        }
    }
    report.finish()
}

impl Args {
    fn best(&self, mut labels: Vec<Label>) -> Outcome {
        labels.truncate(self.top_k.map_or(5, usize::from));
        let lines =
            labels.iter().map(|it| format!("{:.4}  {}", it.score, Escaped(&it.label))).collect();
        (json!({ "labels": labels }), lines)
    }

    /// Places count characters, as Python's do.
    fn tagged(&self, text: &str, tokens: Vec<Tagged>) -> Outcome {
        let (key, parts) = if self.entities {
            ("entities", Tagged::entities(&tokens))
        } else {
            ("tokens", tokens)
        };
        let describe = |Tagged { span, label, score, .. }: &Tagged| {
            let (start, end) = (
                text.floor_char_boundary(span.start),
                text.ceil_char_boundary(span.end.max(span.start)),
            );
            let (word, [start, end]) =
                (&text[start..end], [start, end].map(|at| text[..at].chars().count()));
            let item =
                json!({ "text": word, "label": label, "score": score, "start": start, "end": end });
            (item, format!("{score:.4}  {}  {}", Escaped(label), Escaped(word)))
        };
        let (items, lines): (Vec<Value>, _) = parts.iter().map(describe).unzip();
        (json!({ key: items }), lines)
    }
}
