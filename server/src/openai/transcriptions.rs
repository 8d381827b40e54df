//! `/v1/audio/transcriptions`.

use std::{
    collections::BTreeMap,
    convert::Infallible,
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
    app::{App, blocking_for},
    batcher::Places,
    failure::{Answer, Failure, json_response},
    models::{Kind, Reason},
};

const FORMATS: [&str; 5] = ["json", "text", "verbose_json", "srt", "vtt"];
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
    pub const MOST_AT_ONCE: usize = 16;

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
            if form.insert(name.clone(), part.bytes().await.map_err(invalid)?).is_some()
                || form.len() > PARTS
            {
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

pub(crate) async fn transcribe(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    // It keeps its room among the bodies until the answer is ready.
    let mut body = app.receive(body).await?;
    let mut form = Form::parse(&headers, std::mem::take(&mut body.bytes)).await?;
    let (_, model) = named(&app, form.take("model"), |kind| {
        if let Kind::Transcriber(it) = kind { Some(it) } else { None }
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
    let options = form.take("language").into_iter().fold(options, TranscribeOptions::language);
    let temperature = form.take("temperature").map_or(Some(0.0), |it| it.parse().ok());
    let temperature = temperature.filter(|it| (0.0..=2.0).contains(it));
    let temperature =
        temperature.ok_or_else(|| Fields::wrong("temperature", "must be a number from 0 to 2"))?;
    let options = options.decoding(GenerateOptions::default().temperature(temperature));
    for (name, neutral) in
        [("prompt", ""), ("stream", "false"), ("timestamp_granularities", "segment")]
    {
        form.only(name, neutral)?;
    }
    form.0.keys().next().map_or(Ok(()), |name| Err(Fields::unsupported(name, "")))?;

    let (_place, turn) = (model.places.admit()?, model.running.clone().acquire_owned().await);
    let (decoding, model) = (model.decoding.clone().lock_owned().await, model.clone());
    let transcript = blocking_for(move |client| {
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
    respond(&format, &transcript)
}

fn respond(
    format: &str,
    Transcript { text, language, duration, segments, .. }: &Transcript,
) -> Answer {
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
    let usage = json!({ "type": "duration", "seconds": duration.ceil() });
    match format {
        "text" => plain(format!("{text}\n")),
        "srt" => plain(cues(',')),
        "vtt" => {
            plain(format!("WEBVTT\n\n{}", cues('.').replace('&', "&amp;").replace('<', "&lt;")))
        }
        "json" => json_response(&json!({ "text": text, "usage": usage })),
        _ => {
            let item = |(id, it): (usize, &Segment)| json!({ "id": id, "start": it.start, "end": it.end, "text": it.text, "tokens": it.ids });
            let segments: Value = segments.iter().enumerate().map(item).collect();
            json_response(
                &json!({ "task": "transcribe", "language": language, "duration": duration, "text": text, "segments": segments, "usage": usage }),
            )
        }
    }
}
