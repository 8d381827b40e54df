//! Models that release `e0fafec` compiled give what it gave.

use zmlc::{
    media::{Audio, TranscribeOptions, Transcriber},
    runtime::include_artifact,
    text::{GenerateOptions, Generator},
};

use super::{families::fixture, speculation::run};
use crate::support::*;

#[test]
fn its_generators_run_on_the_engine_and_its_decoder_speculates() {
    let cases = [
        (include_artifact!("../../fixtures/frozen/decoder.zmlc"), 12, -19.2503, true),
        (include_artifact!("../../fixtures/frozen/t5.zmlc"), 52, -35.6135, false),
    ];
    for (artifact, id, log_prob, has_batch) in cases {
        let generator = Generator::new(&artifact.unwrap().load(cpu())).unwrap();
        let options = GenerateOptions::default().max_tokens(8).log_probs(0).speculate(true);
        let made = run(&generator, &generator.prompt("the cat sat").unwrap(), &options);
        assert_eq!((made.ids(), made.accepted_tokens() > 0), (&[id; 8][..], has_batch));
        assert_close(&[made.log_probs().iter().map(|it| it.log_prob).sum()], &[log_prob], 1e-3);
    }
}

#[test]
fn its_whisper_does_too() {
    let artifact = include_artifact!("../../fixtures/frozen/whisper.zmlc").unwrap();
    let whisper = Transcriber::new(&artifact.load(cpu())).unwrap();
    let options = TranscribeOptions::default().language("fr").timestamps(true);
    let heard =
        whisper.transcribe(&Audio::open(fixture("short.flac"), 16_000).unwrap(), &options).unwrap();
    assert_eq!(Vec::from_iter(heard.segments.iter().map(|it| &*it.text)), ["r", "zz"]);
}
