//! The cases of a language model. The llama.cpp peer shares this file, so both sides answer them alike.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;

use crate::protocol::{self, number, numbers};

pub trait LanguageModel {
    /// Forgets all but the first `len` tokens, and keeps the cache's memory.
    fn truncate(&mut self, len: usize);

    /// Appends `ids` and gives the logits after the last of them.
    fn feed(&mut self, ids: &[i32]) -> Result<&[f32]>;

    /// Appends `ids` and visits the logits after each of them, with its index.
    fn feed_each(&mut self, ids: &[i32], visit: impl FnMut(usize, &[f32])) -> Result<()>;

    /// The sizes that the driver asks this side for.
    fn sizes(&self) -> serde_json::Value;
}

/// Times are in seconds for each token.
pub fn serve(mut model: impl LanguageModel) -> Result<()> {
    protocol::serve(|case, args| {
        // `resume` is `decode` after some of the tokens that the case before it left in the cache.
        let (case, kept, args) = match (case, args) {
            ("resume", [kept, args @ ..]) => ("decode", number(kept)?, args),
            _ => (case, 0, args),
        };
        model.truncate(kept);
        Ok(match (case, args) {
            ("decode", [steps, earlier @ .., last]) => {
                if !earlier.is_empty() {
                    model.feed(&numbers(earlier)?)?;
                }
                let (steps, mut id, mut ids) = (number::<u32>(steps)?, number(last)?, Vec::new());
                let start = Instant::now();
                for _ in 0..steps {
                    id = argmax(model.feed(&[id])?);
                    ids.push(id);
                }
                let seconds = start.elapsed().as_secs_f64() / f64::from(steps);
                json!({ "seconds": seconds, "result": ids })
            }
            ("prefill", [_, ..]) => {
                let (ids, start) = (numbers(args)?, Instant::now());
                let logits = model.feed(&ids)?;
                std::hint::black_box(argmax(logits));
                let seconds = start.elapsed().as_secs_f64() / ids.len() as f64;
                json!({ "seconds": seconds, "result": logits })
            }
            // For each id but the first, its log-probability and that of the likeliest token.
            ("score", [_, _, ..]) => {
                let (ids, mut given, mut best) = (numbers::<i32>(args)?, Vec::new(), Vec::new());
                model.feed_each(&ids[..ids.len() - 1], |at, logits| {
                    let top = f64::from(logits[argmax(logits) as usize]);
                    let sum: f64 = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum();
                    given.push(f64::from(logits[ids[at + 1] as usize]) - top - sum.ln());
                    best.push(-sum.ln());
                })?;
                json!({ "given": given, "best": best })
            }
            ("sizes", []) => model.sizes(),
            _ => bail!("unknown case {case} with {} arguments", args.len()),
        })
    })
}

pub fn argmax(logits: &[f32]) -> i32 {
    let better = |best: (i32, f32), next: (i32, f32)| if next.1 > best.1 { next } else { best };
    (0..).zip(logits.iter().copied()).fold((0, f32::NEG_INFINITY), better).0
}
