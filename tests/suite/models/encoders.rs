use zmlc::{models::ModelOptions, prelude::*, text::Embedder};

use super::{expected, load, with_model};
use crate::support::*;

#[test]
fn bert_matches_transformers_in_any_buckets() {
    let (sandbox, expected) = (with_model("bert"), &expected()["bert"]);
    let texts: Vec<&str> =
        expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    for options in [ModelOptions::default(), ModelOptions::default().lengths([4]).batches([2])] {
        let embedder = Embedder::new(&load(&sandbox, options).unwrap()).unwrap();
        embedder.warm_up().unwrap();
        assert_eq!(
            (embedder.dimension(), embedder.max_length(), embedder.embed([""; 0]).unwrap().len()),
            (80, 20, 0)
        );
        // More texts than any batch holds, from two threads.
        let many = || embedder.embed(texts.repeat(3)).unwrap().concat();
        for embeddings in std::thread::scope(|scope| {
            [scope.spawn(many), scope.spawn(many)].map(|thread| thread.join().unwrap())
        }) {
            assert_close(&embeddings, &numbers(&expected["embeddings"]).repeat(3), 1e-4);
        }
    }

    sandbox.write("model/pool/config.json", r#"{"pooling_mode_cls_token": true}"#);
    sandbox.zmlc("compile model -o m.zmlc --batches 1").succeeds();
    let printed = sandbox.zmlc("embed m.zmlc --json hats of").succeeds().json();
    assert_close(&numbers(&printed[1]), &numbers(&expected["embeddings"][5])[..16], 1e-4);
    sandbox.zmlc("generate m.zmlc --prompt hi").fails(&["not a text generator"]);
}

#[test]
fn embed_streams_the_lines_of_a_file_or_of_standard_input() {
    let sandbox = with_model("bert");
    sandbox.zmlc("compile model -o m.zmlc --lengths 8 --batches 64").succeeds();
    let embedder =
        Embedder::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap();
    let (long, lines) =
        ("the hats of ".repeat(400_000), ["hats of é", "", "-", "the hats of the hats of the"]);
    assert_eq!(embedder.encode(&long).unwrap(), embedder.encode(&long[..200]).unwrap());
    let expected = embedder.embed(lines).unwrap().concat();

    let utf16: Vec<u8> = format!("\u{feff}{}\r\n", lines.join("\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for content in [
        lines.join("\n").into_bytes(),
        format!("\u{feff}{}\r", lines.join("\r")).into_bytes(),
        utf16,
    ] {
        let printed =
            sandbox.zmlc("embed m.zmlc --json -").stdin(sandbox.input(content)).succeeds();
        assert_close(&numbers(&printed.json()), &expected, 1e-5);
    }
    // More than are held at a time.
    sandbox.write("texts", format!("{}\n", lines.join("\n")).repeat(2050));
    sandbox.zmlc("embed m.zmlc --input texts --output out.npy").succeeds();
    let saved = Weights::open(sandbox.path("out.npy")).unwrap();
    let array = saved.read(saved.iter().next().unwrap().0).unwrap();
    assert_eq!(array.shape().sizes().collect::<Vec<_>>(), [8200, 80]);
    assert_close(array.as_slice().unwrap(), &expected.repeat(2050), 1e-5);
    sandbox
        .zmlc("embed m.zmlc --input - --output out.jsonl")
        .stdin(sandbox.input(lines.join("\n")))
        .succeeds();
    let rows = String::from_utf8(sandbox.read("out.jsonl")).unwrap();
    assert_close(
        &numbers(&rows.lines().map(|row| row.parse::<serde_json::Value>().unwrap()).collect()),
        &expected,
        1e-5,
    );

    assert_eq!(
        sandbox.zmlc("embed m.zmlc --json -").stdin(sandbox.input("")).succeeds().out,
        "[]\n"
    );
    sandbox.write("latin", b"of\ncaf\xe9\n");
    sandbox
        .zmlc("embed m.zmlc --input latin --output out.jsonl")
        .fails(&["line 2 of latin", "not UTF-8"]);
    assert_eq!(sandbox.read("out.jsonl"), rows.as_bytes());
    sandbox.zmlc("embed m.zmlc --input out.jsonl --output out.jsonl").fails(&["also an input"]);
    sandbox.zmlc("embed m.zmlc of --output out.csv").fails(&[".npy or .jsonl"]);
}

#[test]
fn resnets_match_transformers() {
    let pixels =
        Array::from_scalars(shape![1, 3, 16, 16; f32], (0..768).map(|i| f64::from(i).sin()))
            .unwrap();
    for name in ["resnet_basic", "resnet_bottleneck"] {
        let classify =
            load(&with_model(name), ModelOptions::default()).unwrap().entry("classify").unwrap();
        assert_close(
            &classify.call(&pixels).unwrap().to_vec().unwrap(),
            &numbers(&expected()[name]),
            1e-4,
        );
    }
}

#[test]
fn the_resnet_example_reads_png_and_jpeg_by_content() {
    let sandbox = with_model("resnet_basic");
    let picture = image::RgbImage::from_pixel(40, 30, image::Rgb([200, 30, 90]));
    picture.save_with_format(sandbox.path("png.jpg"), image::ImageFormat::Png).unwrap();
    picture.save_with_format(sandbox.path("jpeg"), image::ImageFormat::Jpeg).unwrap();
    let planes = [200f32, 30.0, 90.0].map(|value| [value / 127.5 - 1.0; 256]);
    let classify = load(&sandbox, ModelOptions::default()).unwrap().entry("classify").unwrap();
    let logits: Vec<f32> = classify
        .call(Array::new(shape![1, 3, 16, 16; f32], planes.as_flattened()).unwrap())
        .unwrap()
        .to_vec()
        .unwrap();
    let best = (0..6).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
    let share = 100.0 / logits.iter().map(|logit| (logit - logits[best]).exp()).sum::<f32>();

    assert!(
        sandbox
            .example("resnet", "png.jpg model")
            .succeeds()
            .out
            .starts_with(&format!("{share:5.1}%  LABEL_{best}\n"))
    );
    assert!(
        sandbox
            .example("resnet", "jpeg model")
            .succeeds()
            .out
            .lines()
            .next()
            .unwrap()
            .ends_with(&format!("LABEL_{best}"))
    );
    sandbox.example("resnet", "model/config.json model").fails(&["cannot read the image"]);
}

#[test]
fn the_load_weights_example_counts_and_times() {
    let printed = with_model("qwen3.gguf").example("load_weights", "model").succeeds().out;
    assert!(
        ["cpu:0", "[1/25] ", "[25/25] token_embd.weight bf16[304, 32]", " MB/s\n"]
            .iter()
            .all(|part| printed.contains(part)),
        "{printed}"
    );
}

#[test]
fn white_space_of_any_length_changes_no_token_and_no_place() {
    let sandbox = super::families::compiled("bert_tokens", "--lengths 40 --batches 1");
    let model = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu());
    let classifier = zmlc::text::Classifier::new(&model).unwrap();
    let [wide, mixed] = [" ".repeat(2 << 20), "\u{3000}\n\t".repeat(1000)];
    let text = format!("{wide}the{mixed}cat{mixed}");
    let (encoded, plain) =
        (classifier.encode(&text).unwrap(), classifier.encode("the cat").unwrap());
    assert!(encoded.ids() == plain.ids() && !encoded.is_cut());
    let tagged = classifier.tag(&[encoded]).unwrap().remove(0);
    assert_eq!(Vec::from_iter(tagged.iter().map(|it| &text[it.span.clone()])), ["the", "cat"]);

    // 37 tokens are left for a pair, and the longer text gets the odd one.
    for (lens, first) in [([3000, 9000], 18), ([9000, 3000], 19), ([60, 50], 19), ([50, 50], 18)] {
        let pair =
            classifier.encode_pair(&"the ".repeat(lens[0]), &"cat ".repeat(lens[1])).unwrap();
        assert!(pair.is_cut() && pair.ids().len() == 40);
        assert_eq!(
            pair.ids().iter().filter(|&&id| id == plain.ids()[1]).count(),
            first,
            "{lens:?}"
        );
    }
}
