//! Reading a recording as one channel at a model's rate.

use std::{
    fmt,
    io::{Cursor, ErrorKind, Read},
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use symphonia::core::{
    codecs::{
        audio::{AudioDecoderOptions, well_known::CODEC_ID_OPUS},
        registry::CodecRegistry,
    },
    errors::Error as Damage,
    formats::{TrackType, probe::Hint},
    io::{MediaSource, MediaSourceStream, ReadOnlySource},
};

use super::{resample::Resampler, wav};
use crate::{
    Error, Result,
    source::{Reason, Source},
};

const SOURCE: Source = Source { kind: "the audio", limit: u32::MAX as usize };
const MAX_HOURS: u64 = 10;

static CODECS: LazyLock<CodecRegistry> = LazyLock::new(|| {
    let mut codecs = CodecRegistry::new();
    symphonia::default::register_enabled_codecs(&mut codecs);
    codecs.register_audio_decoder::<symphonia_adapter_libopus::OpusDecoder>();
    codecs
});

/// One channel of up to 10 hours, whose samples lie from -1 to 1. Clones share it.
#[derive(Clone, PartialEq)]
pub struct Audio {
    samples: Arc<Vec<f32>>,
    rate: u32,
}

impl Audio {
    /// Reads a WAV, FLAC, MP3, MP4, Ogg or WebM file of under 4 GiB, whatever its name. Its channels are averaged, and resampled to `rate`.
    pub fn open(path: impl AsRef<Path>, rate: u32) -> Result<Audio> {
        SOURCE.open(path.as_ref(), |bytes| decode(bytes, rate, &|| true))
    }

    /// Likewise for a file's content.
    pub fn decode(bytes: &[u8], rate: u32) -> Result<Audio> {
        Audio::decode_while(bytes, rate, &|| true)
    }

    /// [`decode`](Self::decode), which asks before each packet whether to go on, and otherwise fails.
    #[doc(hidden)]
    pub fn decode_while(bytes: &[u8], rate: u32, is_wanted: &dyn Fn() -> bool) -> Result<Audio> {
        SOURCE.decode(bytes, |bytes| decode(bytes, rate, is_wanted))
    }

    /// From one channel's samples at `rate` a second.
    pub fn from_samples(samples: &[f32], rate: u32) -> Result<Audio> {
        converted(samples, [rate; 2])
    }

    /// The same sound at another rate.
    pub fn resampled(&self, rate: u32) -> Result<Audio> {
        if rate == self.rate {
            Ok(self.clone())
        } else {
            converted(&self.samples, [self.rate, rate])
        }
    }

    /// Its samples.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// Its samples in a second.
    pub fn rate(&self) -> u32 {
        self.rate
    }

    /// How long it is.
    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.samples.len() as f64 / f64::from(self.rate))
    }

    fn new(samples: Vec<f32>, rate: u32) -> Result<Audio, Reason> {
        match samples.iter().all(|sample| sample.abs() <= 1e6) {
            _ if samples.is_empty() => Err("it holds no samples".into()),
            true => Ok(Audio { samples: samples.into(), rate }),
            false => Err("it has samples that are not finite, or far outside -1 to 1".into()),
        }
    }
}

impl fmt::Debug for Audio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Audio({:?} at {} Hz)", self.duration(), self.rate)
    }
}

fn check_length(frames: u64, rate: u32) -> Result<(), Reason> {
    match frames <= MAX_HOURS * 3600 * u64::from(rate) {
        true => Ok(()),
        false => Err(format!("it is longer than {MAX_HOURS} hours, the limit").into()),
    }
}

fn converted(samples: &[f32], [from, to]: [u32; 2]) -> Result<Audio> {
    let convert = || {
        let mut resampler = Resampler::new(from, to)?;
        check_length(samples.len() as u64, from)?;
        resampler.push(samples.iter().copied())?;
        Audio::new(resampler.finish()?, to)
    };
    convert().map_err(|reason| Error::Invalid(format!("the audio is unusable: {reason}")))
}

fn decode(bytes: &[u8], rate: u32, is_wanted: &dyn Fn() -> bool) -> Result<Audio, Reason> {
    let damaged = |error: Damage| format!("it is damaged, or in an unusual encoding ({error})");
    let header = wav::finished_header(bytes).unwrap_or_default();
    let content = header.as_slice().chain(&bytes[header.len()..]);
    // An MP4 file may have its index at its end. But in a source that can seek, the length of an MP3 file that states none would be guessed.
    let source: Box<dyn MediaSource> = match bytes.get(4..8) {
        Some(b"ftyp") => Box::new(Cursor::new(bytes)),
        _ => Box::new(ReadOnlySource::new(content)),
    };
    let stream = MediaSourceStream::new(source, Default::default());
    let probed = symphonia::default::get_probe().probe(
        &Hint::new(),
        stream,
        Default::default(),
        Default::default(),
    );
    let mut format = probed.map_err(|error| match error {
        Damage::Unsupported(what) if what.contains("probe") => {
            "it is not a WAV, FLAC or MP3 file, and not MP4, Ogg or WebM".to_owned()
        }
        other => damaged(other),
    })?;
    let track = format.default_track(TrackType::Audio).ok_or("it has no sound")?.clone();
    let parameters =
        track.codec_params.as_ref().and_then(|it| it.audio()).ok_or("it has no sound")?;
    // Trimming by the header would drop all but the first of MP3 files that were joined.
    let options = AudioDecoderOptions::default().gapless(false);
    let mut decoder = CODECS.make_audio_decoder(parameters, &options).map_err(damaged)?;
    let own_rate = parameters.sample_rate.ok_or("it states no sample rate")?;
    let mut resampler = Resampler::new(own_rate, rate)?;

    let stated = track.num_frames;
    check_length(stated.unwrap_or(0), own_rate)?;
    // Opus's decoder trims both ends itself, which a container may not count.
    let is_trimmed = parameters.codec == CODEC_ID_OPUS;
    let [delay, padding] =
        [track.delay, track.padding].map(|it| u64::from(it.filter(|_| !is_trimmed).unwrap_or(0)));
    let (mut frames, mut interleaved) = (0, Vec::<f32>::new());
    let end = stated.map_or(0, |stated| delay + stated);
    // WebM states only the time of its longest track, and a live recording none.
    let info = format.media_info();
    let time = info
        .time_base
        .zip(info.duration)
        .filter(|_| stated.is_none() && format.tracks().len() == 1);
    let seconds =
        time.map_or(0.0, |(base, ticks)| base.calc_duration_saturating(ticks).as_secs_f64());
    let (least, slack) =
        (end.max((seconds * f64::from(own_rate)) as u64), is_trimmed || time.is_some());
    loop {
        if !is_wanted() {
            return Err("it was abandoned".into());
        }
        let packet = match format.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            Err(Damage::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(damaged(error).into()),
        };
        if packet.track_id != track.id {
            continue;
        }
        let decoded = decoder.decode(&packet).map_err(damaged)?;
        let channels = decoded.spec().channels().count().max(1);
        decoded.copy_to_vec_interleaved(&mut interleaved);
        let mixed =
            interleaved.chunks_exact(channels).map(|all| all.iter().sum::<f32>() / channels as f32);
        let is_sound = |at: &u64| *at >= delay && !(end..end + padding).contains(at);
        resampler.push(mixed.zip(frames..).filter(|it| is_sound(&it.1)).map(|it| it.0))?;
        frames += decoded.frames() as u64;
        check_length(frames.saturating_sub(delay + padding), own_rate)?;
    }
    if frames + u64::from(if slack { own_rate / 8 } else { 0 }) < least {
        let [found, stated] = [frames, least].map(|frames| frames as f64 / f64::from(own_rate));
        return Err(format!(
            "it is cut short or damaged: it holds {found:.2} s of the {stated:.2} s that it states"
        )
        .into());
    }
    Audio::new(resampler.finish()?, rate)
}
