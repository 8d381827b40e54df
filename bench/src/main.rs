//! zmlc's side of the benchmarks. The driver starts it in a folder of inputs, once for each job.

mod add;
mod answer;
mod calls;
mod chain;
mod checkpoint;
mod compile;
mod decode;
mod export;
mod generate;
mod language;
mod mobilenet;
mod network;
mod protocol;
mod transcribe;
mod whisper;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["calls"] => calls::serve_calls(),
        ["trace"] => calls::serve_tracing(),
        ["compile"] => compile::serve(),
        ["load", index] => checkpoint::load(index),
        ["language", artifact] => language::serve(generate::Generate::open(artifact)?),
        ["decode", artifact] => decode::serve(artifact),
        ["steps", artifact] => answer::serve_steps(artifact),
        ["answer", artifact, prompts, ref draft @ ..] => {
            answer::serve(artifact, prompts, draft.first().copied())
        }

        ["chain", weights] => chain::serve(weights),
        ["export", model, weights, artifact] => export::write(model, weights, artifact),
        ["network", artifact] => network::serve(artifact, &Default::default()),
        ["network", artifact, threads] => {
            network::serve(artifact, &zmlc::PlatformOptions::default().threads(threads.parse()?))
        }
        ["transcribe", artifact, audio] => transcribe::serve(artifact, audio),
        ["add", count] => add::serve(protocol::number(count)?),
        _ => bail!("unknown job {args:?}\n  help: `make bench` runs this program"),
    }
}
