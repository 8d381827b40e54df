//! `zmlc generate` and `zmlc embed`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use serde_json::json;
use zmlc_runtime::{Artifact, LoadOptions, LoadedArtifact};
use zmlc_text::{Embedder, Finish, GenerateOptions, Generator, Message};

use super::{
    console::{say, say_json},
    run::platform_for,
};

#[derive(clap::Args)]
struct Model {
    /// The artifact
    #[arg(value_parser = super::stdin::or_path())]
    file: PathBuf,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
}

impl Model {
    fn load(&self) -> Result<LoadedArtifact> {
        let artifact = Artifact::open(&self.file)?;
        Ok(artifact
            .load_with(&platform_for(&artifact)?, LoadOptions::default().strict(self.strict)))
    }
}

/// Continue a prompt with a language model, streaming the text
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc generate smol.zmlc --chat --prompt \"Why is the sky blue?\""
)]
pub(super) struct GenerateArgs {
    #[command(flatten)]
    model: Model,
    /// The text to continue or, with --chat, to answer
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// Put the prompt into the model's chat template, as the user's turn
    #[arg(long)]
    chat: bool,
    /// With --chat, a system turn to put first
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// Stop after this many tokens; otherwise at a stop token or the context's end
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 is greedy, which is the default unless --top-k or --top-p makes it 1
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Sample among only the best K tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest best tokens whose probabilities reach P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Print one JSON value at the end, instead of streaming
    #[arg(long)]
    json: bool,
}

impl GenerateArgs {
    fn options(&self) -> GenerateOptions {
        let samples = self.top_k.is_some() || self.top_p.is_some();
        let options =
            GenerateOptions::default().temperature(self.temperature.unwrap_or(f64::from(samples)));
        let options = self
            .max_tokens
            .into_iter()
            .fold(options.top_k(self.top_k.unwrap_or(0)), GenerateOptions::max_tokens);
        self.seed.into_iter().fold(
            self.top_p.into_iter().fold(options, GenerateOptions::top_p),
            GenerateOptions::seed,
        )
    }
}

pub(super) fn generate(args: &GenerateArgs) -> Result<()> {
    let generator = Generator::new(&args.model.load()?)?;
    let turns: Vec<Message> =
        args.system.iter().map(Message::system).chain([Message::user(&args.prompt)]).collect();
    let prompt =
        if args.chat { generator.encode_chat(&turns) } else { generator.encode(&args.prompt) }?;
    let (mut generation, mut text) = (generator.generate(&prompt, &args.options())?, String::new());
    for piece in &mut generation {
        let piece = piece?;
        if !args.json {
            io::stdout().write_all(piece.as_bytes()).and_then(|()| io::stdout().flush())?;
        }
        text += &piece;
    }
    if args.json {
        say_json(&json!({
            "prompt_ids": prompt,
            "ids": generation.ids(),
            "text": text,
            "finish": generation.finish(),
            "prefill_tokens_per_s": generation.prefill_tokens_per_s(),
            "decode_tokens_per_s": generation.decode_tokens_per_s(),
        }))?;
    } else {
        say!("")?;
    }
    if generation.finish() == Some(Finish::ContextFull) {
        tracing::warn!(
            "stopped at the end of the context, which holds {} tokens",
            generator.context()
        );
    }
    Ok(())
}

/// Print an embedding for each text
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc embed minilm.zmlc --json \"first text\" \"second text\"")]
pub(super) struct EmbedArgs {
    #[command(flatten)]
    model: Model,
    /// The texts; each is cut at the model's maximum length
    #[arg(required = true, value_name = "TEXT")]
    texts: Vec<String>,
    /// Print one JSON array of arrays, instead of a line of numbers for each text
    #[arg(long)]
    json: bool,
}

pub(super) fn embed(args: &EmbedArgs) -> Result<()> {
    let embeddings = Embedder::new(&args.model.load()?)?.embed(&args.texts)?;
    if args.json {
        return Ok(say!("{}", serde_json::to_string(&embeddings)?)?);
    }
    for embedding in embeddings {
        say!("{}", embedding.iter().map(f32::to_string).collect::<Vec<_>>().join(" "))?;
    }
    Ok(())
}
