//! Reranking, transcribing, prompts for embeddings, and an encoder-decoder.

use super::*;
use crate::models::families::{compiled, fixture};

/// Serves a fixture as `m`.
fn serving(name: &str, flags: &str) -> (Sandbox, Served) {
    let sandbox = compiled(name, flags);
    let served = Served::new(&sandbox, "m.zmlc");
    (sandbox, served)
}

#[test]
fn reranking_gives_the_commands_scores() {
    let (sandbox, served) = serving("reranker", "--lengths 40 --batches 4");
    let expected = sandbox.zmlc("rerank m.zmlc --json --query cat the mat dog").succeeds().json();
    let request = json!({ "query": "cat", "documents": ["the", { "text": "mat" }, "dog"] });
    let rerank = |more| served.client.post("/v1/rerank", &with(request.clone(), more));
    for answer in together(3, |_| rerank(json!({})).json()) {
        for (got, expected) in (0..3).map(|at| (&answer["results"][at], &expected[at])) {
            assert_eq!(
                [&got["index"], &got["document"]["text"]],
                [&expected["index"], &expected["text"]]
            );
            assert_close(&numbers(&got["relevance_score"]), &numbers(&expected["score"]), 1e-6);
        }
        assert_eq!(answer["usage"]["total_tokens"], 15);
    }
    let best = rerank(json!({ "top_n": 1, "return_documents": false })).json()["results"].take();
    assert!(
        best[0]["index"] == expected[0]["index"]
            && best[0]["document"].is_null()
            && best[1].is_null(),
        "{best}"
    );
    assert_eq!(
        rerank(json!({ "documents": [] })).fails(400, "from 1 to 2048")["param"],
        "documents"
    );
    let newer = served.client.post(
        "/v2/rerank",
        &with(request.clone(), json!({ "top_n": 1, "max_tokens_per_doc": 4096 })),
    );
    assert_eq!(newer.json()["results"], best);
    rerank(json!({ "rank_fields": ["title"] })).fails(400, "not supported");
    served
        .client
        .post("/v1/embeddings", &json!({ "model": "m", "input": "a" }))
        .fails(400, "/v1/rerank");
}

#[test]
fn transcribing_gives_the_commands_text() {
    let (sandbox, served) = serving("whisper", "");
    let (path, sound) = (fixture("long.flac"), std::fs::read(fixture("long.flac")).unwrap());
    let expected =
        sandbox.zmlc("transcribe m.zmlc --json --language fr").arg(path).succeeds().json()[0]
            .take();
    let post = |file: &[u8], fields: &[(&str, &str)]| {
        let parts = fields
            .iter()
            .map(|it| (it.0, it.1.as_bytes()))
            .chain([("file", file), ("language", b"fr")]);
        let head =
            |name| format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
        let body = Vec::from_iter(
            parts
                .flat_map(|(name, it)| [head(name).as_bytes(), it, b"\r\n"].concat())
                .chain(*b"--cut--\r\n"),
        );
        Response::read(served.client.send(
            "POST /v1/audio/transcriptions",
            "Content-Type: multipart/form-data; boundary=cut\r\n",
            &body,
        ))
    };
    for answer in together(3, |_| post(&sound, &[("model", "m"), ("temperature", "0.0")]).json()) {
        assert_eq!(answer["text"], expected["text"]);
    }
    let verbose = post(&sound, &[("response_format", "verbose_json")]).json();
    assert_eq!(
        [&verbose["language"], &verbose["segments"][1]["end"]],
        [&expected["language"], &expected["segments"][1]["end"]]
    );
    let end = format!("00:00:{:06.3}", expected["segments"][0]["end"].as_f64().unwrap())
        .replace('.', ",");
    let subtitles = String::from_utf8(post(&sound, &[("response_format", "srt")]).body).unwrap();
    assert!(
        subtitles.starts_with("1\n00:00:00,") && subtitles.contains(&format!(" --> {end}\n")),
        "{subtitles}"
    );

    assert_eq!(post(b"", &[]).fails(400, "it is empty")["param"], "file");
    post(&sound[..sound.len() / 2], &[]).fails(400, "cut short");
    post(&sound, &[("prompt", "Ada")]).fails(400, "takes no prompt");
    post(&sound, &[("chunking_strategy", "auto")])
        .fails(400, "`chunking_strategy` is not supported");
    let timed = post(
        &sound,
        &[
            ("response_format", "verbose_json"),
            ("timestamp_granularities[]", "word"),
            ("timestamp_granularities[]", "segment"),
        ],
    )
    .json();
    let words = sandbox
        .zmlc("transcribe m.zmlc --json --words --language fr")
        .arg(fixture("long.flac"))
        .succeeds()
        .json()[0]["segments"][0]["words"][0]
        .take();
    assert_eq!(
        [&timed["words"][0]["word"], &timed["words"][0]["end"], &timed["segments"]],
        [&words["text"], &words["end"], &verbose["segments"]]
    );
    assert!(
        words["end"].is_f64()
            && verbose["segments"][0]["avg_logprob"].as_f64().is_some_and(|it| it < 0.0)
    );
    served.client.post("/v1/audio/transcriptions", &json!({})).fails(400, "multipart/form-data");
    assert_eq!(served.client.metric("zmlc_requests_in_flight"), 0.0);
}

#[test]
fn an_embedding_takes_the_prompt_that_is_named() {
    let (sandbox, served) = serving("sentences", "--lengths 40 --batches 2");
    let names = [("", json!({})), ("--prompt-name query", json!({ "prompt_name": "query" }))];
    let got = together(2, |at| {
        served
            .client
            .post("/v1/embeddings", &with(json!({ "input": "cat" }), names[at].1.clone()))
            .json()
    });
    for ((flags, _), got) in names.iter().zip(got) {
        let expected = sandbox.zmlc(&format!("embed m.zmlc --json cat {flags}")).succeeds().json();
        assert_close(&numbers(&got["data"][0]["embedding"]), &numbers(&expected), 1e-5);
    }
    served
        .client
        .post("/v1/embeddings", &json!({ "input": "a", "prompt_name": "b" }))
        .fails(400, "\"query\"");
}

#[test]
fn an_encoder_decoder_completes_each_prompt_apart() {
    let (sandbox, served) = serving("flan_t5", "--context 32 --lengths 32");
    let generator =
        Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap();
    let prompts = ["the cat sat", "the cat sat on the mat", "the cat", "the cat sat"];
    let complete = |at: usize| {
        served
            .client
            .post("/v1/completions", &with(completion(prompts[at], 40), json!({ "model": "m" })))
            .json()
    };
    for (prompt, answer) in
        prompts.iter().cycle().zip(together(4, complete).into_iter().chain([complete(0)]))
    {
        assert_eq!(
            answer["choices"][0]["text"],
            greedy(&generator, &generator.encode(prompt).unwrap(), 40)
        );
        assert_eq!(answer["usage"]["completion_tokens"], 31);
    }
}

#[test]
fn a_text_that_is_cut_is_reported() {
    let long = "cat ".repeat(50);
    let texts = json!(["the", long, "mat"]);
    for (name, command, route, request, list) in [
        ("sentences", "embed m.zmlc", "/v1/embeddings", json!({ "input": texts }), "data"),
        (
            "reranker",
            "rerank m.zmlc -q cat",
            "/v1/rerank",
            json!({ "query": "cat", "documents": texts }),
            "results",
        ),
    ] {
        let (sandbox, served) = serving(name, "--lengths 40 --batches 2");
        let warnings = sandbox.zmlc(command).args(["the", &long, "mat"]).succeeds().err;
        let warnings =
            Vec::from_iter(warnings.lines().filter(|it| it.contains("sees only the first")));
        assert!(warnings.len() == 1 && warnings[0].ends_with("text 2"), "{warnings:?}");

        for _ in 0..2 {
            let answer = served.client.post(route, &request).json();
            assert!(answer["warning"].as_str().unwrap().ends_with("[1]"), "{answer}");
            for item in answer[list].as_array().unwrap() {
                assert_eq!(item["truncated"] == true, item["index"] == 1);
            }
        }
        let short = request.to_string().replace(&long, "dog");
        assert!(served.client.post(route, &short).json().get("warning").is_none());
        assert_eq!(served.client.metric("zmlc_truncated_texts_total"), 2.0);
        served.process.terminate();
        assert_eq!(served.ended().matches("sees only the first").count(), 1);
    }
}
