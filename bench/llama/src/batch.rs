//! Greedy decoding of several sequences at once, as llama.cpp's server batches it.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;

use crate::{
    language::{LanguageModel, argmax},
    model::Model,
    protocol::{self, number, numbers},
};

/// A case has a number of steps, and then a prompt for each sequence, all equally long. Only the
/// steps after the prompts are timed. Times are in seconds for each token.
pub fn serve(file: &str, threads: i32, sequences: usize) -> Result<()> {
    let mut model = Model::open(file, threads, [256, sequences as u32])?;
    protocol::serve(|case, args| {
        let ("decode", [steps, ids @ ..]) = (case, args) else { bail!("unknown case {case}") };
        let (steps, ids) = (number::<usize>(steps)?, numbers::<i32>(ids)?);
        let len = ids.len() / sequences;
        model.truncate(0);
        let prompts =
            ids.iter().enumerate().map(|(at, &id)| (id, at % len, at / len, at % len == len - 1));
        model.decode_together(&prompts.collect::<Vec<_>>())?;
        let (mut rows, start) = (Vec::from_iter((len - 1..ids.len()).step_by(len)), Instant::now());
        for position in len..len + steps {
            let next = |(sequence, &row)| {
                Ok((argmax(model.logits(row as i32)?), position, sequence, true))
            };
            let tokens: Vec<_> = rows.iter().enumerate().map(next).collect::<Result<_>>()?;
            model.decode_together(&tokens)?;
            rows = (0..sequences).collect();
        }
        Ok(json!({ "seconds": start.elapsed().as_secs_f64() / (steps * sequences) as f64 }))
    })
}
