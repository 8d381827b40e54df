//! `zmlc transcribe`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;
use zmlc_media::{Audio, Segment, TranscribeOptions, Transcriber, Transcript};
use zmlc_text::GenerateOptions;

use super::{
    Model,
    each::{self, Report},
    sampling::Sampling,
};

/// Print what is said in recordings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc transcribe whisper.zmlc talk.mp3 --language de")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    model: Model,
    /// WAV, FLAC, MP3, MP4, Ogg or WebM files of up to 10 hours, at any rate; - is standard input
    #[arg(required = true, value_name = "AUDIO")]
    files: Vec<PathBuf>,
    /// The language that is spoken, as a code such as de or by its English name; otherwise it is detected
    #[arg(short, long, value_name = "L")]
    language: Option<String>,
    /// Give the text in English
    #[arg(long)]
    translate: bool,
    /// Print a line for each segment, with the seconds at which it starts and ends
    #[arg(long)]
    timestamps: bool,
    /// Likewise for each word
    #[arg(long)]
    words: bool,
    /// Text that is taken to come before the recording, such as names in their spelling
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    /// Print one JSON array, with an object for each file
    #[arg(long)]
    json: bool,
    /// With --json, each token's log-probability, and those of the N likeliest in its place
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
}

pub(in crate::cli) fn run(args: &Args) -> Result<()> {
    let transcriber =
        Transcriber::new(&args.model.load(args.files.iter().any(|it| it.as_os_str() == "-"))?)?;
    let options = TranscribeOptions::default()
        .translate(args.translate)
        .timestamps(args.timestamps)
        .words(args.words);
    let options = args.prompt.iter().fold(options, TranscribeOptions::prompt);
    let options = args.language.iter().fold(options, TranscribeOptions::language);
    let options = args.sampling.max_tokens.into_iter().fold(options, TranscribeOptions::max_tokens);
    let decoding = args.sampling.options(|schema| transcriber.json_schema(schema))?;
    let options =
        options.decoding(args.logprobs.into_iter().fold(decoding, GenerateOptions::log_probs));
    // A mistake in these is said once, and before any file is read.
    transcriber.start(&Audio::from_samples(&[0.0], transcriber.sample_rate())?, &options)?;

    let mut report = Report::new(args.json, args.files.len() > 1);
    for file in &args.files {
        let audio = Audio::open(each::path(file), transcriber.sample_rate()).map_err(Into::into);
        let transcript = audio.and_then(|audio| {
            transcribe(&transcriber, &audio, &options)
                .with_context(|| format!("cannot transcribe {}", file.display()))
        });
        let timed = |Segment { start, end, text, .. }: &Segment| {
            format!("[{start:.2} {end:.2}] {}", text.trim())
        };
        let lines = |it: &Transcript| {
            if args.words {
                let words = it.segments.iter().flat_map(|it| &it.words);
                words.map(|it| format!("[{:.2} {:.2}] {}", it.start, it.end, it.text)).collect()
            } else if args.timestamps {
                it.segments.iter().map(timed).collect()
            } else {
                vec![it.text.clone()]
            }
        };
        report.add(&file.to_string_lossy(), transcript.map(|it| (json!(it), lines(&it))))?;
    }
    report.finish()
}

fn transcribe(
    transcriber: &Transcriber,
    audio: &Audio,
    options: &TranscribeOptions,
) -> Result<Transcript> {
    // It counts seconds, and hides itself unless stderr is a terminal.
    let bar = ProgressBar::new(audio.duration().as_secs()).with_finish(ProgressFinish::AndClear);
    let mut transcription = transcriber.start(audio, options)?;
    for segments in &mut transcription {
        segments?.last().into_iter().for_each(|last| bar.set_position(last.end as u64));
    }
    Ok(transcription.transcript()?)
}
