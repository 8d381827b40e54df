//! Frozen models give what they gave. Release `e0fafec` compiled those of the first two tests.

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

#[test]
fn a_hybrid_decoder_keeps_its_kernels_of_version_6() {
    let cases = [
        (include_artifact!("../../fixtures/frozen/delta-v6.zmlc"), -7.4579),
        (include_artifact!("../../fixtures/frozen/sinks-v6.zmlc"), -13.9793),
    ];
    for (artifact, log_prob) in cases {
        let model = artifact.unwrap().load(cpu());
        let bucket = model.artifact().entry("generate").unwrap().buckets().next().unwrap();
        assert!(bucket.has_form_for(zmlc::PlatformKind::Cpu));
        let generator = Generator::new(&model).unwrap();
        let made = run(
            &generator,
            &generator.prompt("the cat sat").unwrap(),
            &GenerateOptions::default().max_tokens(4).log_probs(0),
        );
        assert_close(&[made.log_probs().iter().map(|it| it.log_prob).sum()], &[log_prob], 1e-3);
    }
}
