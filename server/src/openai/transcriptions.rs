//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore};
use zmlc_media::{Audio, Segment, TranscribeOptions, Transcriber, Transcript};
use zmlc_runtime::LoadedArtifact;
use zmlc_text::GenerateOptions;

use super::{fields::Fields, named};
use crate::{
    ServerOptions,
    app::{App, apart},
    batcher::Places,
    failure::{Answer, Failure, json_response},
    models::{Kind, Reason},
};

const FORMATS: [&str; 5] = ["json", "text", "verbose_json", "srt", "vtt"];
const GRANULARITIES: &str = "timestamp_granularities";
/// The most parts in a form.
const PARTS: usize = 32;
/// Only one recording that is longer than this is held at a time.
const LONG: Duration = Duration::from_secs(600);

pub(crate) struct ServedTranscriber {
    transcriber: Transcriber,
    /// One for each transcription that may run.
    running: Arc<Semaphore>,
    /// Held while a recording is decoded, and for as long as a long one is in memory.
    decoding: Arc<Mutex<()>>,
    pub places: Places,
    /// The calls of the model so far.
    pub steps: AtomicU64,
}

impl ServedTranscriber {
    const MOST_AT_ONCE: usize = 16;

    pub fn new(model: &LoadedArtifact, options: &ServerOptions) -> Result<Self, Reason> {
        let transcriber = Transcriber::new(model)?;
        transcriber.warm_up()?;
        let parallel = transcriber
            .parallel()
            .min(options.parallel.unwrap_or(usize::MAX))
            .min(Self::MOST_AT_ONCE);
        Ok(ServedTranscriber {
            transcriber,
            running: Semaphore::new(parallel).into(),
            decoding: Arc::default(),
            places: Places::new(options.queue.saturating_add(parallel)),
            steps: AtomicU64::new(0),
        })
    }
}

/// The parts of a form, each of which must be taken.
struct Form(BTreeMap<String, Bytes>);

impl Form {
    async fn parse(headers: &HeaderMap, body: Vec<u8>) -> Answer<Form> {
        let invalid =
            |error| Failure::invalid(format!("the body must be multipart/form-data: {error}"));
        let kind =
            headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let whole = futures_util::stream::iter([Ok::<_, Infallible>(body)]);
        let (mut parts, mut form) = (
            multer::Multipart::new(whole, multer::parse_boundary(kind).map_err(invalid)?),
            BTreeMap::new(),
        );
        while let Some(part) = parts.next_field().await.map_err(invalid)? {
            let name = part.name().unwrap_or_default().trim_end_matches("[]").to_owned();
            // It is a list, so each value counts as a part of its own.
            let (name, value) = match (part.bytes().await.map_err(invalid)?, name.as_str()) {
                (value, GRANULARITIES) => {
                    (format!("{name}={}", String::from_utf8_lossy(&value)), value)
                }
                (value, _) => (name, value),
            };
            if form.insert(name.clone(), value).is_some() || form.len() > PARTS {
                return Err(Fields::wrong(&name, "is given twice, or among too many"));
            }
        }
        Ok(Form(form))
    }

    /// One that is empty counts as absent.
    fn take(&mut self, name: &str) -> Option<String> {
        self.0
            .remove(name)
            .filter(|it| !it.is_empty())
            .map(|it| String::from_utf8_lossy(&it).into())
    }

    /// Refuses a part unless it has the value that changes nothing.
    fn only(&mut self, name: &str, neutral: &str) -> Answer<()> {
        let is_neutral = |it: &String| {
            it.eq_ignore_ascii_case(neutral)
                || it.parse::<f64>().is_ok_and(|it| neutral.parse() == Ok(it))
        };
        self.take(name).filter(|it| !is_neutral(it)).map_or(Ok(()), |_| {
            Err(Fields::unsupported(name, format!(", unless it is {neutral:?}")))
        })
    }
}

pub(crate) async fn transcribe<const TRANSLATES: bool>(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    // It keeps its room among the bodies until the answer is ready.
    let mut body = app.receive(body).await?;
    let mut form = Form::parse(&headers, std::mem::take(&mut body.bytes)).await?;
    let (_, model) = named(&app, form.take("model"), |kind| {
        if let Kind::Transcriber(it) = kind { Some(it.clone()) } else { None }
    })?;
    let file = form.0.remove("file").ok_or_else(|| Fields::missing("file"))?;
    let format = form.take("response_format").unwrap_or("json".into());
    if !FORMATS.contains(&format.as_str()) {
        return Err(Fields::wrong(
            "response_format",
            format!("must be one of {}", FORMATS.join(", ")),
        ));
    }
    let options = TranscribeOptions::default().timestamps(FORMATS[2..].contains(&format.as_str()));
    let [words, segments] =
        ["word", "segment"].map(|it| form.take(&format!("{GRANULARITIES}={it}")).is_some());
    let is_verbose = format == "verbose_json";
    if words && !is_verbose {
        return Err(Fields::wrong(
            GRANULARITIES,
            "needs the `response_format` `verbose_json` for words",
        ));
    }
    let options = options
        .translate(TRANSLATES)
        .words(words)
        .confidence(is_verbose)
        .prompt(form.take("prompt").unwrap_or_default());
    let options = form.take("language").into_iter().fold(options, TranscribeOptions::language);
    let temperature = form.take("temperature").map_or(Some(0.0), |it| it.parse().ok());
    let temperature = temperature.filter(|it| (0.0..=2.0).contains(it));
    let temperature =
        temperature.ok_or_else(|| Fields::wrong("temperature", "must be a number from 0 to 2"))?;
    let options = options.decoding(GenerateOptions::default().temperature(temperature));
    form.only("stream", "false")?;
    form.0.keys().next().map_or(Ok(()), |name| Err(Fields::unsupported(name, "")))?;

    let (_place, turn) = (model.places.admit()?, model.running.clone().acquire_owned().await);
    let decoding = model.decoding.clone().lock_owned().await;
    let transcript = apart(move |client| {
        let audio =
            Audio::decode_while(&file, model.transcriber.sample_rate(), &|| client.is_waiting())
                .map_err(|it| Failure::from(it).param("file"))?;
        let _held = (turn, Some(decoding).filter(|_| audio.duration() > LONG));
        let mut work = model.transcriber.start(&audio, &options)?;
        let before_step = || {
            model.steps.fetch_add(client.is_waiting().into(), Ordering::Relaxed);
            client.is_waiting()
        };
        while work.next_while(&before_step).transpose()?.is_some() {}
        Ok(work.transcript()?)
    })
    .await?;
    if !is_verbose {
        return respond(&format, &transcript);
    }
    let Transcript { text, language, duration, .. } = &transcript;
    let (task, language) =
        if TRANSLATES { ("translate", Some("en")) } else { ("transcribe", language.as_deref()) };
    let mut body = json!({ "task": task, "language": language.unwrap_or_default(), "duration": duration, "text": text, "usage": usage(*duration) });
    if segments || !words {
        body["segments"] =
            transcript.segments.iter().enumerate().map(|it| detailed(it, temperature)).collect();
    }
    if words {
        let all = transcript.segments.iter().flat_map(|it| &it.words);
        body["words"] =
            all.map(|it| json!({ "word": it.text, "start": it.start, "end": it.end })).collect();
    }
    json_response(&body)
}

fn usage(duration: f64) -> Value {
    json!({ "type": "duration", "seconds": duration.ceil() })
}

fn detailed((id, segment): (usize, &Segment), temperature: f64) -> Value {
    let Segment { start, end, text, ids, confidence, .. } = segment;
    // Text that repeats itself shrinks most.
    let packed = flate2::bufread::ZlibEncoder::new(text.as_bytes(), Default::default())
        .read_to_end(&mut Vec::new())
        .unwrap_or(1);
    json!({
        "id": id, "start": start, "end": end, "text": text, "tokens": ids, "temperature": temperature,
        "seek": confidence.map(|it| (it.window * 100.0).round() as u64),
        "avg_logprob": confidence.map(|it| it.log_prob.max(-9999.0)),
        "no_speech_prob": confidence.map(|it| it.no_speech),
        "compression_ratio": text.len() as f64 / packed as f64,
    })
}

fn respond(format: &str, Transcript { text, duration, segments, .. }: &Transcript) -> Answer {
    let cues = |point: char| {
        let clock = move |seconds: f64| {
            let ms = (seconds * 1000.0).round() as u64;
            format!(
                "{:02}:{:02}:{:02}{point}{:03}",
                ms / 3_600_000,
                ms / 60_000 % 60,
                ms / 1000 % 60,
                ms % 1000
            )
        };
        // A cue's text must not end it, or look like its times.
        let line =
            |text: &str| Vec::from_iter(text.split_whitespace()).join(" ").replace("-->", "->");
        let cue = move |(it, number): (&Segment, usize)| {
            format!("{number}\n{} --> {}\n{}\n\n", clock(it.start), clock(it.end), line(&it.text))
        };
        String::from_iter(segments.iter().zip(1..).map(cue))
    };
    let plain = |body: String| {
        Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response())
    };
    match format {
        "text" => plain(format!("{text}\n")),
        "srt" => plain(cues(',')),
        "vtt" => {
            plain(format!("WEBVTT\n\n{}", cues('.').replace('&', "&amp;").replace('<', "&lt;")))
        }
        _ => json_response(&json!({ "text": text, "usage": usage(*duration) })),
    }
}
