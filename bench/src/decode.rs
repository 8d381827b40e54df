//! Greedy decoding through `Generator`, one token in each step.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use zmlc::{
    Artifact, Platform,
    text::{GenerateOptions, Generator},
};

use crate::protocol::{self, number};

/// A case has a number of steps and the words of a prompt. The prompt's own step, which gives the
/// first token, comes before those steps and is not timed. Times are in seconds for each token.
pub fn serve(artifact: &str) -> Result<()> {
    let generator = Generator::new(&Artifact::open(artifact)?.load(&Platform::cpu()?))?;
    protocol::serve(|case, args| {
        let [steps, words @ ..] = args else { bail!("the case {case} takes a number of steps") };
        let (steps, prompt) = (number::<usize>(steps)?, generator.encode(&words.join(" "))?);
        let options = GenerateOptions::default().max_tokens(1 + steps).speculate(false);
        let mut generation = generator.generate(&prompt, &options)?;
        generation.next().transpose()?;
        let (untimed, start) = (generation.ids().len(), Instant::now());
        generation.by_ref().try_for_each(|piece| piece.map(drop))?;
        let (seconds, ids) = (start.elapsed().as_secs_f64(), generation.ids());
        Ok(match case {
            // The model may end this text early.
            "continue" => json!({ "prompt": prompt, "result": ids }),
            "decode" => {
                let (timed, finish) = (ids.len() - untimed, generation.finish());
                ensure!(timed == steps, "{timed} of {steps} steps were timed; the end: {finish:?}");
                json!({ "seconds": seconds / steps as f64, "prompt": prompt, "result": ids })
            }
            _ => bail!("unknown case {case}"),
        })
    })
}
