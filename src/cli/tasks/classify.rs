//! `zmlc classify`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zmlc_media::{Image, ImageClassifier, ZeroShotClassifier};
use zmlc_runtime::shapes::Escaped;
use zmlc_text::{Candidates, Classifier, Label, Tagged};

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
    after_help = "Examples:\n  zmlc classify vit.zmlc cat.jpg dog.png\n  zmlc classify ner.zmlc --entities \"Ada lived in London.\"\n  zmlc classify mnli.zmlc --labels sport,travel \"We fly to Rome.\""
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// Image files or texts, as the model takes. - is standard input: one image, or a text on each line
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,
    /// How many labels to give for an image or a whole text; the default is 5, or all of --labels
    #[arg(long, value_name = "K")]
    top_k: Option<std::num::NonZeroUsize>,
    /// Join labelled tokens into entities, and leave out the others
    #[arg(long)]
    entities: bool,
    /// Choose among these, with a model of entailment or one that embeds texts and images
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', conflicts_with = "entities")]
    labels: Vec<String>,
    /// The sentence that each of --labels is put into, in the place of {}
    #[arg(long, value_name = "TEXT", requires = "labels")]
    template: Option<String>,
    /// Score each of --labels on its own, so that several may apply
    #[arg(long, requires = "labels")]
    multi_label: bool,
    /// Print one JSON array, with an object for each input
    #[arg(long)]
    json: bool,
}

type Outcome = (Value, Vec<String>);

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let reads_stdin = args.inputs.iter().any(|input| input == "-");
    let model = args.model.load(reads_stdin)?;
    let tokens_only = "--entities applies only to a model that labels tokens";
    let candidates = args
        .template
        .iter()
        .fold(Candidates::new(&args.labels).independent(args.multi_label), Candidates::template);
    if takes_images(&model, "embed_images") {
        ensure!(
            !args.labels.is_empty(),
            "the model has no labels of its own\n  help: give some with --labels"
        );
        let classifier = ZeroShotClassifier::new(&model, &candidates)?;
        return args.images(classifier.largest_batch(), |images| classifier.classify(images));
    } else if takes_images(&model, "classify") {
        ensure!(!args.entities, tokens_only);
        ensure!(
            args.labels.is_empty(),
            "--labels does not apply to a model of images that has labels of its own"
        );
        let classifier = ImageClassifier::new(&model)?;
        return args.images(classifier.largest_batch(), |images| classifier.classify(images));
    }

    let (classifier, mut report) =
        (Classifier::new(&model)?, Report::new(args.json, args.inputs.len() > 1 || reads_stdin));
    ensure!(!args.entities || classifier.labels_tokens(), tokens_only);
    ensure!(
        args.top_k.is_none() || !classifier.labels_tokens(),
        "--top-k does not apply to a model that labels tokens"
    );
    if !args.labels.is_empty() {
        for text in each::texts(&args.inputs) {
            let name = text.as_ref().cloned().unwrap_or_default();
            report.add(
                &name,
                text.and_then(|text| Ok(args.best(classifier.zero_shot(&text, &candidates)?))),
            )?;
        }
        return report.finish();
    }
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
    fn images(
        &self,
        batch: usize,
        classify: impl Fn(&[Image]) -> zmlc_media::Result<Vec<Vec<Label>>>,
    ) -> Result<()> {
        let mut report = Report::new(self.json, self.inputs.len() > 1);
        for names in self.inputs.chunks(batch) {
            let images = names.iter().map(|name| Ok(Image::open(each::path(name))?)).collect();
            for (name, labels) in names.iter().zip(together(images, |images| Ok(classify(images)?)))
            {
                report.add(name, labels.map(|labels| self.best(labels)))?;
            }
        }
        report.finish()
    }

    fn best(&self, mut labels: Vec<Label>) -> Outcome {
        labels.truncate(self.top_k.map_or(self.labels.len().max(5), usize::from));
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
