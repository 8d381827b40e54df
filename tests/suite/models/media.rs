//! Images and recordings, good and bad.

use std::f32::consts::TAU;

use zmlc::{
    media::{Audio, Image},
    prelude::*,
};

use super::families::{compiled, fixture, read_json};
use crate::support::*;

fn content(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

/// 16-bit samples of one channel. The header states `stated` bytes of them.
pub fn wav(rate: u32, samples: &[f32], stated: Option<u32>) -> Vec<u8> {
    let len = stated.unwrap_or(2 * samples.len() as u32);
    let numbers = |all: &[u32]| Vec::from_iter(all.iter().flat_map(|it| it.to_le_bytes()));
    let format = numbers(&[16, 0x1_0001, rate, 2 * rate, 0x10_0002]);
    let data = Vec::from_iter(samples.iter().flat_map(|it| ((it * 32768.0) as i16).to_le_bytes()));
    [
        &b"RIFF"[..],
        &numbers(&[len.saturating_add(36)]),
        b"WAVEfmt ",
        &format,
        b"data",
        &numbers(&[len]),
        &data,
    ]
    .concat()
}

/// A chunk that is not sound.
const TAG: &[u8] = b"LIST\x04\0\0\0INFO";

/// With another length stated for the whole file.
fn with_total(mut wav: Vec<u8>, total: u32) -> Vec<u8> {
    wav[4..8].copy_from_slice(&total.to_le_bytes());
    wav
}

fn tone(hertz: f32, rate: u32) -> Vec<f32> {
    (0..rate / 4).map(|at| 0.5 * (TAU * hertz * at as f32 / rate as f32).sin()).collect()
}

#[test]
fn any_format_and_rate_gives_the_same_sound() {
    let files = [
        wav(16_000, &tone(440.0, 16_000), None),
        wav(8000, &tone(440.0, 8000), Some(u32::MAX)),
        wav(96_000, &tone(440.0, 96_000), Some(0x7fff_f000)),
        wav(16_000, &tone(440.0, 16_000), Some(0)),
        with_total(wav(16_000, &tone(440.0, 16_000), Some(0)), 0),
        with_total(wav(16_000, &tone(440.0, 16_000), Some(0)), 8036),
        with_total(wav(16_000, &tone(440.0, 16_000), Some(u32::MAX)), 0),
        with_total([wav(16_000, &tone(440.0, 16_000), None), TAG.into()].concat(), 0),
        content("tone.flac"),
        content("tone.mp3"),
    ];
    for file in files {
        let audio = Audio::decode(&file, 16_000).unwrap();
        assert_eq!(audio.samples().len(), 4000);
        // Within one sample's delay.
        assert_close(&audio.samples()[300..3700], &tone(440.0, 16_000)[300..3700], 0.09);
    }
    let high =
        Audio::from_samples(&tone(9000.0, 48_000), 48_000).unwrap().resampled(16_000).unwrap();
    assert_close(&high.samples()[300..3700], &[0.0; 3400], 1e-3);
    assert!(Audio::decode(&content("tone.mp3").repeat(2), 16_000).unwrap().samples().len() >= 8000);
}

#[test]
fn whispers_entries_match_transformers() {
    let (sandbox, expected) =
        (compiled("whisper", "--dtype f32"), read_json(&fixture("whisper.json")));
    let model = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu());
    let audio = Audio::open(fixture("long.flac"), 16_000).unwrap();
    let log_mel =
        model.entry("spectrogram").unwrap().call(vector(&audio.samples()[..16_240])).unwrap();
    let peak = log_mel.to_vec::<f32>().unwrap().into_iter().fold(f32::MIN, f32::max);
    let (memory, step) = (
        model.entry("encode").unwrap().call((log_mel, peak, 100)).unwrap(),
        model.entry("transcribe").unwrap(),
    );
    let mut cache = step.zeros("cache").unwrap();
    for (at, expected) in expected.as_array().unwrap().iter().enumerate() {
        let logits;
        [logits, cache] =
            step.call((vector(&[at as i32]), at as i32, &memory, cache)).unwrap().unpack().unwrap();
        assert_close(&logits.to_vec().unwrap()[..32], &numbers(expected), 1e-3);
    }
}

#[test]
fn a_bad_recording_is_named_and_the_others_are_transcribed() {
    let (sandbox, sound) = (compiled("whisper", ""), tone(440.0, 16_000));
    let half = |name: &str| content(name)[..content(name).len() / 2].to_vec();
    let bad = [
        ("empty", Vec::new(), "it is empty"),
        ("text", b"not a sound".to_vec(), "not a WAV, FLAC or MP3"),
        ("header", wav(16_000, &[], None), "no samples"),
        ("tag", with_total([wav(16_000, &[], None), TAG.into()].concat(), 48), "no samples"),
        ("cut.wav", wav(16_000, &sound, Some(20_000)), "cut short"),
        ("cut.flac", half("long.flac"), "cut short"),
        ("cut.mp3", half("tone.mp3"), "cut short"),
        ("long", wav(16_000, &sound, Some(1_200_000_000)), "longer than 10 hours"),
        ("slow", wav(3, &sound, None), "3 Hz"),
    ];
    bad.iter().for_each(|(name, bytes, _)| sandbox.write(name, bytes));
    std::fs::File::create(sandbox.path("huge")).unwrap().set_len(1 << 32).unwrap();
    let mut command = sandbox.zmlc("transcribe m.zmlc --json huge");
    command.args(bad.iter().map(|it| it.0)).arg("-").stdin(sandbox.input(content("short.flac")));
    let items = command
        .fails(&["10 of 11 inputs failed", "the audio huge: it has more than 4294967295 bytes"])
        .json();
    for (item, (name, _, cause)) in items.as_array().unwrap()[1..].iter().zip(bad) {
        assert!(item["input"] == name && item["error"].as_str().unwrap().contains(cause), "{item}");
    }
    let alone = sandbox.zmlc("transcribe m.zmlc").arg(fixture("short.flac")).succeeds().out;
    assert_eq!(alone, format!("{}\n", items[10]["text"].as_str().unwrap()));
    sandbox
        .zmlc("transcribe m.zmlc empty --language xx")
        .fails(&["no language \"xx\"", "de, en, fr"]);
}

fn encoded(image: &image::RgbImage, format: image::ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[test]
fn a_bad_image_is_named_and_the_others_get_their_results() {
    let (classifier, embedder) = (compiled("vit", "--batches 2"), compiled("dinov2_base", ""));
    let (png, picture) =
        (content("wide.png"), image::open(fixture("wide.png")).unwrap().into_rgb8());
    let (jpeg, mut wide) =
        (encoded(&picture, image::ImageFormat::Jpeg), encoded(&picture, image::ImageFormat::Bmp));
    wide[18..26].copy_from_slice(&[20_000u32.to_le_bytes(); 2].concat());
    let bad: [(&str, &[u8], &str); 5] = [
        ("empty", b"", "it is empty"),
        ("text", b"not a picture", "not a PNG, JPEG"),
        ("cut.png", &png[..png.len() / 2], "damaged"),
        ("cut.jpg", &jpeg[..jpeg.len() - 200], "cut short"),
        ("wide", &wide, "20000 by 20000 pixels"),
    ];
    let names = format!("good {} missing good", bad.map(|it| it.0).join(" "));
    let causes = [&bad.map(|it| it.2)[..], &["6 of 8 inputs failed"]].concat();
    for sandbox in [&classifier, &embedder] {
        sandbox.write("good", &png);
        bad.iter().for_each(|(name, bytes, _)| sandbox.write(name, bytes));
    }
    let items = classifier.zmlc(&format!("classify m.zmlc --json {names}")).fails(&causes).json();
    assert!(
        items[0] == items[7] && items[0]["labels"].is_array() && items[1]["error"].is_string(),
        "{items}"
    );
    let rows = embedder.zmlc(&format!("embed m.zmlc --json {names}")).fails(&causes).json();
    assert!(rows[0] == rows[7] && rows[0].is_array() && rows[6].is_null(), "{rows}");
    embedder.write("list", names.replace(' ', "\n"));
    embedder.zmlc("embed m.zmlc --input list --output out.npy").fails(&causes);
    let saved = Weights::open(embedder.path("out.npy")).unwrap();
    let saved: Vec<f32> = saved.read(saved.iter().next().unwrap().0).unwrap().to_vec().unwrap();
    assert!(saved[16..112].iter().all(|it| it.is_nan()));
    assert_close(&saved[112..], &numbers(&rows[0]), 1e-6);
}

#[test]
fn a_photograph_is_turned_upright() {
    let jpeg = encoded(&image::RgbImage::new(30, 10), image::ImageFormat::Jpeg);
    // An EXIF segment whose one entry is orientation 6, a quarter turn.
    let exif =
        b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let image = Image::decode(&[&jpeg[..2], exif, &jpeg[2..], b"a trailer"].concat()).unwrap();
    assert_eq!([image.width(), image.height()], [10, 30]);
}

#[test]
fn a_file_with_any_byte_changed_gives_a_result_or_an_error() {
    let mut random = fastrand::Rng::with_seed(1);
    let picture = image::open(fixture("tall.png")).unwrap().into_rgb8();
    let images = [image::ImageFormat::Jpeg, image::ImageFormat::Gif, image::ImageFormat::WebP]
        .map(|it| encoded(&picture, it));
    let sounds = [wav(16_000, &[0.1; 99], None), content("tone.flac"), content("tone.mp3")];
    let mut changed = |file: &Vec<u8>| {
        let mut file = file.clone();
        let at = random.usize(..file.len().min(200));
        file[at] = random.u8(..);
        file
    };
    let refused = (0..60).flat_map(|at| {
        [
            Image::decode(&changed(&images[at % 3])).err(),
            Audio::decode(&changed(&sounds[at % 3]), 44_100).err(),
        ]
    });
    let messages = Vec::from_iter(refused.flatten().map(|error| error.to_string()));
    assert!(
        messages.len() > 10 && messages.iter().all(|it| it.starts_with("cannot read the ")),
        "{messages:?}"
    );
}

#[test]
fn speech_is_decoded_as_text_is() {
    use zmlc::{
        media::{TranscribeOptions, Transcriber},
        text::GenerateOptions,
    };
    let sandbox = compiled("whisper", "--dtype f32");
    let transcriber =
        Transcriber::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap();
    let [short, long] =
        ["short.flac", "long.flac"].map(|it| Audio::open(fixture(it), 16_000).unwrap());
    let hear = |audio: &Audio, decoding: GenerateOptions| {
        transcriber.transcribe(audio, &TranscribeOptions::default().decoding(decoding)).unwrap()
    };
    let hot = |seed| GenerateOptions::default().temperature(1.5).seed(seed).log_probs(1);
    let alone = [1, 2, 3, 4, 5].map(|seed| hear(&long, hot(seed)));
    assert_ne!(alone[0].text, alone[1].text);
    assert!(
        alone[0].segments.iter().all(|it| it
            .log_probs
            .iter()
            .map(|it| it.id)
            .eq(it.ids.iter().copied()))
    );
    let (hear, long) = (&hear, &long);
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4, 5].map(|seed| scope.spawn(move || hear(long, hot(seed))));
        assert_eq!(
            threads.map(|it| it.join().unwrap().text),
            alone.each_ref().map(|it| it.text.clone())
        );
    });

    let text = &hear(&short, hot(1)).text;
    let (at, stop) = text
        .char_indices()
        .find(|&(at, it)| at > 3 && it.is_ascii_alphabetic() && text.find(it) == Some(at))
        .unwrap();
    assert_eq!(hear(&short, hot(1).stop(stop)).text, text[..at].trim());
    let schema = transcriber.json_schema(&serde_json::json!({"enum": ["yes", "no"]})).unwrap();
    let answer = hear(&short, GenerateOptions::default().constraint(&schema)).text;
    assert!(["\"yes\"", "\"no\""].contains(&answer.as_str()), "{answer}");
}

#[test]
fn what_phones_and_browsers_record_is_read_and_damage_is_an_error() {
    let files =
        std::fs::read_dir(repository("tests/fixtures/audio")).unwrap().map(|it| it.unwrap().path());
    let files = Vec::from_iter(files.filter(|it| !it.ends_with("generate.py")));
    assert_eq!(files.len(), 9);
    for (path, mut random) in files.iter().zip((0..).map(fastrand::Rng::with_seed)) {
        let audio = Audio::open(path, 16_000).unwrap();
        // An encoder's delay shifts the tone, so only its strength at 440 Hz counts.
        let wave = |phase: f32| {
            (0..)
                .zip(&audio.samples()[2000..6000])
                .map(|(at, it)| {
                    it * (at as f32 * std::f32::consts::TAU * 440.0 / 16e3 + phase).sin()
                })
                .sum::<f32>()
                / 2e3
        };
        let (strength, seconds) =
            (wave(0.0).hypot(wave(std::f32::consts::FRAC_PI_2)), audio.duration().as_secs_f32());
        assert!(
            (strength - 0.5).abs() < 0.03 && (0.49..0.55).contains(&seconds),
            "{path:?}: {strength}, {seconds} s"
        );

        let bytes = std::fs::read(path).unwrap();
        // A recording that states no length for its sound may end anywhere.
        let is_open =
            ["live.webm", "video.webm", "fragments.mp4"].iter().any(|it| path.ends_with(it));
        assert!(
            is_open || Audio::decode(&bytes[..bytes.len() * 2 / 3], 16_000).is_err(),
            "{path:?}"
        );
        for _ in 0..40 {
            let mut damaged = bytes.clone();
            (0..3).for_each(|_| damaged[random.usize(..bytes.len())] = random.u8(..));
            assert!(
                Audio::decode(&damaged, 16_000).map_or(true, |it| it.duration().as_secs() < 10),
                "{path:?}"
            );
        }
    }
}
