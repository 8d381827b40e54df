//! `hf://` addresses, against a small hub on the loopback interface.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
};

use zmlc::Weights;

use crate::support::*;

/// Serves `files` as every repository, except that some repositories' names say how they fail.
pub fn serve(files: Vec<(&'static str, Vec<u8>)>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let path: Vec<&str> = lines[0].split(' ').nth(1).unwrap().split('/').collect();
            let (repository, name) =
                (path[2], if path[1] == "api" { "listing" } else { path[path.len() - 1] });
            let (status, body) = match (repository, files.iter().find(|file| file.0 == name)) {
                ("gated", _) if !lines.iter().any(|line| line.ends_with("Bearer secret")) => {
                    ("401 No\r\nx-error-code: GatedRepo", &[][..])
                }
                ("absent", _) => ("401 No\r\nx-error-code: RepoNotFound", &[][..]),
                (_, Some((_, content))) => ("200 OK", &content[..]),
                (_, None) => ("404 No", &[][..]),
            };
            let head = format!(
                "x-repo-commit: c0\r\netag: {}\r\ncontent-length: {}",
                name.replace('.', "-"),
                body.len()
            );
            let sent = match repository {
                _ if lines[0].starts_with("HEAD") => 0,
                "dropped" | "stalled"
                    if name.starts_with("one.")
                        && !lines.iter().any(|it| it.starts_with("range:")) =>
                {
                    body.len() / 2
                }
                _ => body.len(),
            };
            let _ = write!(stream, "HTTP/1.1 {status}\r\n{head}\r\nconnection: close\r\n\r\n")
                .and_then(|()| stream.write_all(&body[..sent]));
            silent.extend((repository == "stalled").then_some(stream));
        }
    });
    endpoint
}

#[test]
fn shards_download_into_the_cache_and_failures_are_explained() {
    let sandbox = Sandbox::new();
    let shard = |name: &str, value: i32| {
        Weights::from_arrays([(name, vector(&[value; 100_000]))])
            .save(sandbox.path("shard"))
            .unwrap();
        sandbox.read("shard")
    };
    let index = br#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#.to_vec();
    let endpoint = serve(vec![
        ("model.safetensors.index.json", index),
        ("one.safetensors", shard("a", 1)),
        ("two.safetensors", shard("b", 2)),
    ]);
    let convert = |repository: &str| -> Command {
        let mut command = sandbox.zmlc(&format!("convert hf://org/{repository} -o out"));
        command.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", sandbox.path("hf"));
        command
    };

    convert("absent").fails(&["hf://org/absent", "no such repository"]);
    convert("gated").fails(&["gated", "HF_TOKEN"]);
    let logs = ["dropped", "stalled"]
        .map(|name| convert(name).env("HF_HUB_DOWNLOAD_TIMEOUT", "1").succeeds().err);
    assert!(
        logs[0].contains("trying again") && logs[1].contains("nothing arrived for 1 s"),
        "{logs:?}"
    );
    convert("other").env("HF_HUB_OFFLINE", "1").fails(&["not in the cache"]);

    convert("gated").env("HF_TOKEN", "secret").succeeds();
    std::fs::remove_file(sandbox.path("out")).unwrap();
    convert("gated").env("HF_HUB_OFFLINE", "1").succeeds();
    let weights = Weights::open(sandbox.path("out")).unwrap();
    assert_eq!(
        ["a", "b"].map(|name| weights.read(name).unwrap()),
        [1, 2].map(|value| vector(&[value; 100_000]))
    );
    assert!(sandbox.path("hf/hub/models--org--gated/snapshots/c0/two.safetensors").is_file());
}

#[test]
fn a_repository_of_gguf_files_gives_its_only_one_or_lists_them() {
    let (sandbox, gguf) =
        (Sandbox::new(), std::fs::read(repository("tests/fixtures/models/llama3.gguf")).unwrap());
    let hub = |names: &[&str]| {
        let listing = serde_json::json!({ "siblings": Vec::from_iter(names.iter().map(|it| serde_json::json!({ "rfilename": it }))) });
        let config = br#"{"model_type": "llama"}"#.to_vec();
        serve(vec![
            ("listing", listing.to_string().into()),
            ("config.json", config),
            ("a.gguf", gguf.clone()),
        ])
    };
    let compile = |endpoint: &str, source: &str| {
        let mut command = sandbox
            .zmlc(&format!("compile hf://org/{source} -o m.zmlc --target portable --batches 1"));
        command
            .env("HF_ENDPOINT", endpoint)
            .env("HF_HOME", sandbox.path("hf"))
            .env("no_proxy", "*");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE");
        command
    };
    let several = hub(&["config.json", "q4/a.gguf", "b.gguf"]);
    compile(&several, "several").fails(&[
        "several GGUF files",
        "\n  hf://org/several/b.gguf\n  hf://org/several/q4/a.gguf",
    ]);
    compile(&several, "several/c.gguf").fails(&["`c.gguf` is missing"]);
    compile(&several, "several/q4/a.gguf").succeeds();
    let named = sandbox.read("m.zmlc");
    compile(&hub(&["README.md", "a.gguf"]), "one").succeeds();
    assert!(sandbox.read("m.zmlc") == named);
}

#[test]
fn the_cache_stands_in_for_a_hub_that_denies_access() {
    let sandbox = Sandbox::new();
    let content =
        |path: &str| std::fs::read(repository("tests/fixtures/families/gpt2").join(path)).unwrap();
    let files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
        .map(|name| (name, content(name)));
    let compile = |endpoint: &str, source: &str| {
        let mut command = sandbox
            .zmlc(&format!("compile hf://org/{source} -o m.zmlc --target portable --batches 1"));
        command
            .env("HF_ENDPOINT", endpoint)
            .env("HF_HOME", sandbox.path("hf"))
            .env("no_proxy", "*");
        for name in [
            "HF_HUB_CACHE",
            "HF_HUB_OFFLINE",
            "HF_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
        ] {
            command.env_remove(name);
        }
        command
    };
    let (hub, cache) = (serve(files.to_vec()), sandbox.path("hf/hub/models--org--gated"));
    compile(&hub, "gated")
        .env("HF_TOKEN", "secret")
        .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        .fails(&["HTTP 401", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    compile(&hub, "gated")
        .env("HF_TOKEN", "secret")
        .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")
        .succeeds();
    let allowed = sandbox.read("m.zmlc");
    let is_the_same = || {
        compile(&hub, "gated").succeeds();
        sandbox.read("m.zmlc") == allowed
    };
    assert!(is_the_same());
    std::fs::remove_file(cache.join(".no_exist/c0/adapter_config.json")).unwrap();
    compile(&hub, "gated").env("HF_HUB_OFFLINE", "1").succeeds();
    // As a download of the whole repository leaves it, without a list of its files and then with one.
    std::fs::remove_dir_all(cache.join(".no_exist")).unwrap();
    assert!(is_the_same());
    let listed = serde_json::Value::from_iter(files.iter().map(|file| (file.0, 0)));
    std::fs::create_dir(cache.join("trees")).unwrap();
    std::fs::write(cache.join("trees/c0.json"), serde_json::json!({ "files": listed }).to_string())
        .unwrap();
    compile(&hub, "gated").env("HF_HUB_OFFLINE", "1").succeeds();
    for name in ["model.safetensors", "generation_config.json"] {
        std::fs::remove_file(cache.join("snapshots/c0").join(name)).unwrap();
        compile(&hub, "gated").fails(&["not in the cache", "HTTP 401", "HF_TOKEN"]);
    }

    let adapted = serve([&files[..], &[("adapter_config.json", b"{}".to_vec())]].concat());
    compile(&adapted, "adapted").fails(&["adapter_config.json"]);
    compile(&adapted, "adapted").env("HF_HUB_OFFLINE", "1").fails(&["adapter_config.json"]);
}
