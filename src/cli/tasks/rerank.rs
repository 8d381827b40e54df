//! `zmlc rerank`.

use std::io;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use zmlc_runtime::shapes::Escaped;
use zmlc_text::Classifier;

use super::{
    Model,
    each::{self, Tally, together},
    lines,
};
use crate::cli::console::{say, say_json};

/// The texts whose tokens are held at a time.
const WINDOW: usize = 1024;

/// Score texts for a query with a cross-encoder, and print them best first
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc rerank marco.zmlc --query \"How tall is it?\" \"It is red.\" \"It is 330 m tall.\""
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// What the texts should answer; - is standard input
    #[arg(short, long, allow_hyphen_values = true)]
    query: String,
    /// The texts; each pair is cut with a warning at the model's maximum length. - stands for the lines of standard input
    #[arg(required = true, value_name = "TEXT")]
    texts: Vec<String>,
    /// Print only the best K
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Print one JSON array of objects with `index`, `score` and `text`
    #[arg(long)]
    json: bool,
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let readers = args.texts.iter().chain([&args.query]).filter(|text| *text == "-").count();
    ensure!(
        readers <= 1,
        "standard input can stand for only one argument, and is given for {readers}"
    );
    let classifier = Classifier::new(&args.model.load(readers > 0)?)?;
    classifier.relevance(&[])?;
    let query = match args.query.as_str() {
        "-" => lines::whole(io::stdin())
            .context("cannot read standard input")?
            .trim_end_matches(['\r', '\n'])
            .to_owned(),
        query => query.to_owned(),
    };
    let pair = classifier.pairs_with(&query).context("cannot read the query")?;
    let (mut texts, mut tally, mut ranked) =
        (each::texts(&args.texts).peekable(), Tally::default(), Vec::new());
    while texts.peek().is_some() {
        let (mut held, mut pairs) = (Vec::new(), Vec::new());
        for text in texts.by_ref().take(WINDOW) {
            held.push(text.as_ref().cloned().unwrap_or_default());
            let number = tally.total + held.len();
            let encoded = text.and_then(|text| {
                pair(&text).with_context(|| format!("cannot score text {number}"))
            });
            encoded
                .iter()
                .for_each(|it| it.warn_if_cut(format_args!("the query and text {number}")));
            pairs.push(encoded);
        }
        for (text, score) in
            held.into_iter().zip(together(pairs, |pairs| Ok(classifier.relevance(pairs)?)))
        {
            let index = tally.total;
            ranked.extend(tally.count(score).map(|score| (index, score, text)));
        }
    }
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked.truncate(args.top_k.unwrap_or(usize::MAX));
    match args.json {
        true => say_json(
            &ranked
                .iter()
                .map(|(index, score, text)| json!({ "index": index, "score": score, "text": text }))
                .collect(),
        )?,
        false => {
            ranked.iter().try_for_each(|(_, score, text)| say!("{score:.4}  {}", Escaped(text)))?
        }
    }
    tally.finish()
}
