//! `zmlc chat`.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use zmlc_text::{ChatOptions, Engine, Error, Generator, Message, Prompt};

use super::{
    Model,
    generate::{Flags, showing, stream, warn_if_full},
    lines::lines,
};
use crate::cli::console::say;

/// Hold a conversation with a language model; each line of standard input is a turn
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc chat smol.zmlc --system \"Answer in one sentence.\"")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// A system turn to put first
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// An image to put before the first turn, for a model that sees; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<std::path::PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let model = args.model.load(true)?;
    let generator = Generator::new(&model)?;
    if generator.settings().chat_template.is_none() {
        anyhow::bail!(
            "the model has no chat template\n  help: give it plain text, with `zmlc generate`"
        );
    }
    let (options, engine) = (
        args.flags.options(&generator)?,
        Engine::new(&generator, &args.flags.engine.options(&model, args.model.strict)?)?,
    );
    let (mut turns, is_live) =
        (Vec::from_iter(args.system.iter().map(Message::system)), io::stdin().is_terminal());
    let (fixed, mut lines) = (turns.len(), lines(io::stdin(), "standard input".into()));
    let mut opening = showing(&args.image)?;
    loop {
        if is_live {
            write!(io::stderr(), "> ")?;
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        if line.trim().is_empty() {
            continue;
        }
        let mut longer = [&turns[..], &[opening.clone().and_text(&line)]].concat();
        let prompt = match fitted(&engine, &mut longer, fixed, &args.flags.chat_options()) {
            Err(error) if is_live => {
                tracing::error!("{error}");
                continue;
            }
            prompt => prompt?,
        };
        let (mut reply, mut answer) = (engine.answer(&prompt, &options)?, String::new());
        for piece in &mut reply {
            let piece = piece?.text;
            stream(&piece)?;
            answer += &piece;
        }
        say!("")?;
        tracing::debug!(
            "{} of the prompt's {} tokens were cached",
            reply.cached_tokens(),
            prompt.ids.len()
        );
        warn_if_full(&generator, engine.capacity(), reply.finish());
        longer.push(Message::assistant(answer));
        (turns, opening) = (longer, Message::user(""));
    }
}

/// The prompt of a conversation. If that leaves an answer less than an eighth of the context, the oldest
/// turns after the first `fixed` go until half is free, so that the cache is not rebuilt at every turn.
fn fitted(
    engine: &Engine,
    turns: &mut Vec<Message>,
    fixed: usize,
    options: &ChatOptions,
) -> Result<Prompt, Error> {
    let (generator, context, before) = (engine.generator(), engine.capacity(), turns.len());
    loop {
        let most = if turns.len() == before { context - context / 8 } else { context / 2 };
        let (prompt, can_drop) = (generator.conversation(turns, options), turns.len() > fixed + 1);
        let is_long = match &prompt {
            Ok(prompt) => prompt.ids.len() > most,
            Err(error) => matches!(error, Error::PromptTooLong { .. } | Error::TextTooLong { .. }),
        };
        if !(is_long && can_drop) {
            if prompt.is_ok() && turns.len() < before {
                tracing::warn!(
                    "the context is full, so the oldest {} turns are forgotten",
                    before - turns.len()
                );
            }
            return prompt;
        }
        turns.drain(fixed..fixed + 2);
    }
}
