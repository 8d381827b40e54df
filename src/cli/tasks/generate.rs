//! `zmlc generate`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::json;
use zmlc_text::{Finish, GenerateOptions, Generator, Message};

use super::{Model, lines, sampling::Sampling};
use crate::cli::console::{say, say_json};

/// Continue a prompt with a language model, streaming the text
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc generate smol.zmlc --chat --prompt \"Why is the sky blue?\""
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// The text to continue or, with --chat, to answer; - is standard input
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// Put the prompt into the model's chat template, as the user's turn
    #[arg(long)]
    chat: bool,
    /// With --chat, a system turn to put first
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    /// Print one JSON value at the end, instead of streaming
    #[arg(long)]
    json: bool,
    /// With --json, each token's log-probability, and those of the N likeliest in its place
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let generator = Generator::new(&args.model.load(args.prompt == "-")?)?;
    let text = match args.prompt.as_str() {
        "-" => lines::whole(io::stdin()).context("cannot read standard input")?,
        text => text.to_owned(),
    };
    let prompt = if args.chat {
        let turns =
            Vec::from_iter(args.system.iter().map(Message::system).chain([Message::user(text)]));
        generator.chat_prompt(&turns, &args.sampling.chat_options())
    } else {
        generator.prompt(&text)
    }?;
    let options = args
        .logprobs
        .into_iter()
        .fold(args.sampling.options(&generator)?, GenerateOptions::log_probs);
    let (mut generation, mut text) = (generator.generate(&prompt, &options)?, String::new());
    for piece in &mut generation {
        let piece = piece?;
        if !args.json {
            stream(&piece)?;
        }
        text += &piece;
    }
    if args.json {
        let mut report = json!({
            "prompt_ids": prompt,
            "ids": generation.ids(),
            "text": text,
            "finish": generation.finish(),
            "prefill_tokens_per_s": generation.prefill_tokens_per_s(),
            "decode_tokens_per_s": generation.decode_tokens_per_s(),
        });
        if args.logprobs.is_some() {
            report["logprobs"] = json!(generation.log_probs());
        }
        say_json(&report)?;
    } else {
        say!("")?;
    }
    warn_if_full(&generator, generation.finish());
    Ok(())
}

pub(super) fn stream(piece: &str) -> io::Result<()> {
    io::stdout().write_all(piece.as_bytes()).and_then(|()| io::stdout().flush())
}

pub(super) fn warn_if_full(generator: &Generator, finish: Option<Finish>) {
    if finish == Some(Finish::ContextFull) {
        tracing::warn!(
            "stopped at the end of the context, which holds {} tokens",
            generator.context()
        );
    }
}
