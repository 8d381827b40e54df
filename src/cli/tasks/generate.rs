//! `zmlc generate`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use serde_json::json;
use zmlc_media::Image;
use zmlc_text::{ChatOptions, Finish, GenerateOptions, Generator, Message};

use super::{Model, engine::EngineFlags, lines, sampling::Sampling};
use crate::cli::console::{say, say_json};

/// Continue a prompt with a language model, streaming the text
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("conversation").multiple(true),
    after_help = "Example:\n  zmlc generate smol.zmlc --chat --prompt \"Why is the sky blue?\""
)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// The text to continue or, with --chat, to answer; - is standard input
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// Put the prompt into the model's chat template, as the user's turn
    #[arg(long, group = "conversation")]
    chat: bool,
    /// An image to put before the prompt, for a model that sees; implies --chat, and may be repeated
    #[arg(long, value_name = "FILE", group = "conversation")]
    image: Vec<PathBuf>,
    /// With --chat, a system turn to put first
    #[arg(long, value_name = "TEXT", requires = "conversation")]
    system: Option<String>,
    #[command(flatten)]
    flags: Flags,
    /// Print one JSON value at the end, instead of streaming
    #[arg(long)]
    json: bool,
    /// With --json, each token's log-probability, and those of the N likeliest in its place
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
}

// What `chat` takes too.
#[derive(clap::Args)]
pub(super) struct Flags {
    #[command(flatten)]
    sampling: Sampling,
    /// Let a message spell special tokens, such as the end of a turn; otherwise its text stays text
    #[arg(long)]
    control_tokens: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

impl Flags {
    pub fn options(&self, generator: &Generator) -> Result<GenerateOptions> {
        let options = self.sampling.options(|schema| generator.json_schema(schema))?;
        Ok(if self.engine.no_speculation { options.speculate(false) } else { options })
    }

    pub fn chat_options(&self) -> ChatOptions {
        ChatOptions::default().control_tokens(self.control_tokens)
    }
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let model = args.model.load(args.prompt == "-")?;
    let generator =
        Generator::with_options(&model, &args.flags.engine.options(&model, args.model.strict)?)?;
    let text = match args.prompt.as_str() {
        "-" => lines::whole(io::stdin()).context("cannot read standard input")?,
        text => text.to_owned(),
    };
    let prompt = if args.chat || !args.image.is_empty() {
        let turns = Vec::from_iter(
            args.system.iter().map(Message::system).chain([showing(&args.image)?.and_text(&text)]),
        );
        generator.conversation(&turns, &args.flags.chat_options())
    } else {
        generator.prompt(&text).map(Into::into)
    }?;
    let options =
        args.logprobs.into_iter().fold(args.flags.options(&generator)?, GenerateOptions::log_probs);
    let (mut generation, mut text) = (generator.answer(&prompt, &options)?, String::new());
    for piece in &mut generation {
        let piece = piece?;
        if !args.json {
            stream(&piece)?;
        }
        text += &piece;
    }
    if args.json {
        let mut report = json!({
            "prompt_ids": prompt.ids,
            "ids": generation.ids(),
            "text": text,
            "finish": generation.finish(),
            "prefill_tokens_per_s": generation.prefill_tokens_per_s(),
            "decode_tokens_per_s": generation.decode_tokens_per_s(),
            "drafted_tokens": generation.drafted_tokens(),
            "accepted_tokens": generation.accepted_tokens(),
        });
        if args.logprobs.is_some() {
            report["logprobs"] = json!(generation.log_probs());
        }
        say_json(&report)?;
    } else {
        say!("")?;
    }
    warn_if_full(&generator, generator.capacity(), generation.finish());
    Ok(())
}

/// A turn of the user's that starts with these images.
pub(super) fn showing(images: &[PathBuf]) -> Result<Message> {
    images.iter().try_fold(Message::user(""), |turn, path| Ok(turn.and_image(Image::open(path)?)))
}

pub(super) fn stream(piece: &str) -> io::Result<()> {
    io::stdout().write_all(piece.as_bytes()).and_then(|()| io::stdout().flush())
}

pub(super) fn warn_if_full(generator: &Generator, capacity: usize, finish: Option<Finish>) {
    if finish == Some(Finish::ContextFull) && capacity < generator.context() {
        tracing::warn!(
            "stopped when the cache was full, at {capacity} tokens\n  help: allow it more with --cache-memory"
        );
    } else if finish == Some(Finish::ContextFull) {
        tracing::warn!("stopped at the end of the context, which holds {capacity} tokens");
    }
}
