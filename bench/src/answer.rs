//! Answers through `Generator`, with speculation or without.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;
use zmlc::{
    Artifact, Platform,
    text::{EngineOptions, Finish, GenerateOptions, Generator},
};

use crate::protocol::{self, number};

/// A case is `default` or `off`. It has a temperature, the most tokens, and the index of one of the file's prompts.
/// The time is that of the tokens after the first.
pub fn serve(artifact: &str, prompts: &str, draft: Option<&str>) -> Result<()> {
    let (platform, prompts) =
        (Platform::cpu()?, serde_json::from_slice::<Vec<String>>(&std::fs::read(prompts)?)?);
    let draft = draft.map(|it| anyhow::Ok(Generator::new(&Artifact::open(it)?.load(&platform))?));
    let options = draft.transpose()?.iter().fold(EngineOptions::default(), EngineOptions::draft);
    let generator = Generator::with_options(&Artifact::open(artifact)?.load(&platform), &options)?;
    generator.warm_up()?;
    protocol::serve(|case, args| {
        let [temperature, most, index] = args else { bail!("the case {case} takes three numbers") };
        let options = GenerateOptions::default()
            .max_tokens(number(most)?)
            .temperature(number(temperature)?)
            .seed(1);
        let options = if case == "off" { options.speculate(false) } else { options };
        let prompt = generator.prompt(&prompts[number::<usize>(index)?])?;
        let mut generation = generator.generate(&prompt, &options)?;
        while generation.ids().is_empty() && generation.advance().transpose()?.is_some() {}
        let start = Instant::now();
        generation.by_ref().try_for_each(|piece| piece.map(drop))?;
        let has_stop = generation.finish() == Some(Finish::StopToken);
        Ok(json!({
            "seconds": start.elapsed().as_secs_f64(),
            "tokens": generation.ids().len() + usize::from(has_stop) - 1,
            "drafted": generation.drafted_tokens(),
            "accepted": generation.accepted_tokens(),
            "prompt": prompt,
            "result": generation.ids(),
        }))
    })
}

/// A case is a number of generations that run together. The time is that of one of their steps.
pub fn serve_steps(artifact: &str) -> Result<()> {
    const STEPS: usize = 16;
    let generator = Generator::new(&Artifact::open(artifact)?.load(&Platform::cpu()?))?;
    generator.warm_up()?;
    let options = GenerateOptions::default().max_tokens(4 * STEPS).speculate(false);
    protocol::serve(|case, _| {
        let all = (0..number::<u32>(case)?).map(|it| generator.generate(&[100 + it], &options));
        let mut all = all.collect::<Result<Vec<_>, _>>()?;
        let mut run = |steps| -> Result<f64> {
            let start = Instant::now();
            for _ in 0..steps {
                all.iter_mut().try_for_each(|it| it.advance().transpose().map(drop))?;
            }
            Ok(start.elapsed().as_secs_f64() / steps as f64)
        };
        // By then all have started.
        run(STEPS / 2)?;
        Ok(json!({ "seconds": run(STEPS)? }))
    })
}
