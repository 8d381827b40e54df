//! The flags for choosing tokens, which `generate`, `chat` and `transcribe` share.

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result};
use zmlc_text::{Constraint, GenerateOptions};

use super::lines;
use crate::cli::stdin;

#[derive(clap::Args)]
pub(super) struct Sampling {
    /// Stop after this many tokens, in speech for each 30 seconds; otherwise at a stop token or the context's end
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Stop just before this text; may be repeated
    #[arg(long = "stop", value_name = "TEXT", allow_hyphen_values = true)]
    stops: Vec<String>,
    /// Sample with the model's own settings, as --top-k, --top-p and --min-p do too; the default is greedy
    #[arg(long)]
    sample: bool,
    /// 0 is greedy. When sampling, the default is the model's, or else 1
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Sample among only the best K tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest best tokens whose probabilities reach P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Sample among the tokens that have at least P times the best one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Above 1, makes the tokens of the prompt and of the text so far less likely
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f64>,
    /// Lower a token's score by this for each time that it has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// Lower a token's score by this once it has been generated
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Add to one token's score; -inf bans it. May be repeated
    #[arg(long = "logit-bias", value_name = "ID=BIAS", value_parser = bias)]
    biases: Vec<(u32, f64)>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Write JSON that fits the schema in this file
    #[arg(long, value_name = "SCHEMA.json", value_parser = stdin::or_path())]
    json_schema: Option<PathBuf>,
}

fn bias(text: &str) -> Result<(u32, f64)> {
    let (id, bias) = text.split_once('=').context("it must be ID=BIAS")?;
    Ok((id.parse()?, bias.parse()?))
}

impl Sampling {
    pub fn options<E: Into<anyhow::Error>>(
        &self,
        constrain: impl FnOnce(&serde_json::Value) -> Result<Constraint, E>,
    ) -> Result<GenerateOptions> {
        let samples =
            self.sample || self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let mut options =
            if samples { GenerateOptions::default().sample() } else { GenerateOptions::default() }
                .frequency_penalty(self.frequency_penalty.unwrap_or(0.0))
                .presence_penalty(self.presence_penalty.unwrap_or(0.0));
        options = self.max_tokens.into_iter().fold(options, GenerateOptions::max_tokens);
        options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        options = self.min_p.into_iter().fold(options, GenerateOptions::min_p);
        options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        options =
            self.repetition_penalty.into_iter().fold(options, GenerateOptions::repetition_penalty);
        options = self.seed.into_iter().fold(options, GenerateOptions::seed);
        options = self.stops.iter().fold(options, GenerateOptions::stop);
        options =
            self.biases.iter().fold(options, |options, &(id, bias)| options.logit_bias(id, bias));
        if let Some(path) = &self.json_schema {
            let read = || anyhow::Ok(serde_json::from_str(&lines::whole(File::open(path)?)?)?);
            let schema =
                read().with_context(|| format!("cannot read the schema {}", path.display()))?;
            options = options.constraint(&constrain(&schema).map_err(Into::into)?);
        }
        Ok(options)
    }
}
