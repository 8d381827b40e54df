//! Models that come and go, their names, and who may call from a browser.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

fn ids(client: Client) -> Vec<String> {
    let listed = client.get("/v1/models").json();
    listed["data"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().into()).collect()
}

#[test]
fn a_hangup_loads_replaces_and_unloads_and_no_request_is_lost() {
    let (sandbox, generator) = (with_files(), Generator::new(&loaded(0)).unwrap());
    std::fs::create_dir(sandbox.path("all")).unwrap();
    sandbox.write("all/tiny.zmlc", &FILES[0].1);
    let mut served = Served::new(&sandbox, "all --alias gpt-4o=tiny");
    let (client, expected) =
        (served.client, greedy(&generator, &generator.encode("the").unwrap(), 8));
    let mut reload = || {
        served.process.signal(rustix::process::Signal::HUP);
        let start = served.log.len();
        while !served.log[start..].ends_with("reloaded\n") {
            assert!(served.stderr.read_line(&mut served.log).unwrap() > 0);
        }
        served.log[start..].to_owned()
    };
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| {
            let ask = || {
                client
                    .post(
                        "/v1/completions",
                        &with(completion("the", 8), json!({ "model": "gpt-4o" })),
                    )
                    .json()
            };
            std::iter::repeat_with(ask)
                .inspect(|it| assert_eq!(it["choices"][0]["text"], expected))
                .take_while(|_| !is_done.load(Ordering::Relaxed))
                .count()
        });
        let logs = [&FILES[0].1[..], &FILES[0].1[..999]].map(|content| {
            sandbox.write("all/tiny.zmlc", content);
            sandbox.write("all/bert.zmlc", &FILES[1].1);
            reload()
        });
        is_done.store(true, Ordering::Relaxed);
        assert!(
            logs[0].contains("serving `tiny`")
                && logs[1].contains("error: cannot serve `tiny`")
                && asking.join().unwrap() > 0,
            "{logs:?}"
        );
    });
    assert_eq!(ids(client), ["tiny", "bert", "gpt-4o"]);

    let running = client.started(3000);
    std::fs::remove_file(sandbox.path("all/tiny.zmlc")).unwrap();
    assert!(!reload().contains("bert"));
    client.post("/v1/completions", &completion("the", 1)).fails(404, "no model `tiny`");
    assert_eq!(Response::read(running).events().pop().unwrap()["usage"]["completion_tokens"], 3000);
    client.post("/v2/repository/models/bert/unload", &"").fails(403, "--model-control");
    assert_eq!(ids(client), ["bert"]);
}

#[test]
fn clients_load_and_unload_only_the_servers_own_files_and_only_if_allowed() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "bert.zmlc rows.zmlc --model-control");
    let (client, change) = (served.client, |path: &str| {
        served.client.post(&format!("/v2/repository/models/{path}"), &json!({}))
    });
    change("rows/unload").json();
    assert_eq!(ids(client), ["bert"]);
    assert_eq!(
        client.post("/v2/repository/index", &"").json()[1],
        json!({ "name": "rows", "state": "UNAVAILABLE" })
    );
    change("tiny/load").fails(404, "no artifact `tiny`");
    client
        .post("/v2/repository/models/rows/load", &json!({ "parameters": { "config": "{}" } }))
        .fails(400, "`parameters`");
    Response::read(client.send(
        "POST /v2/repository/models/bert/unload",
        "Origin: https://a.test\r\n",
        b"",
    ))
    .fails(403, "web page");
    change("rows/load").json();
    assert_eq!(ids(client), ["bert", "rows", "rows:negative"]);
}

#[test]
fn a_hub_model_is_compiled_once() {
    let sandbox = with_model("llama3");
    let files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    let endpoint = crate::cli::hub::serve(
        files.map(|name| (name, sandbox.read(&format!("model/{name}")))).into(),
    );
    let logs = [false, true].map(|is_offline| {
        let mut command = sandbox.zmlc("serve --port 0 hf://org/name");
        command
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HOME", sandbox.path("hf"))
            .env("no_proxy", "*")
            .env_remove("HF_HUB_CACHE");
        command.env("HF_HUB_OFFLINE", u8::from(is_offline).to_string());
        let served = Served::by(command);
        assert_eq!(served.client.get("/v1/models/org/name").json()["id"], "org/name");
        assert_eq!(
            served
                .client
                .post("/v1/completions", &with(completion("the", 2), json!({ "model": "name" })))
                .json()["model"],
            "org/name"
        );
        served.log
    });
    assert_eq!(logs.map(|it| it.contains("compiling `generate`")), [true, false]);
    assert_eq!(sandbox.zmlc("cache clean --json").succeeds().json()["models"]["entries"], 1);
}

#[test]
fn only_the_listed_origins_may_read_answers() {
    let sandbox = with_files();
    sandbox.write("keys", "ada");
    let allowed = |served: &Served, method: &str, origin: &str| {
        let headers = format!(
            "Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization\r\n"
        );
        let response =
            Response::read(served.client.send(&format!("{method} /v1/embeddings"), &headers, b""));
        (response.status, response.head.contains(&format!("access-control-allow-origin: {origin}")))
    };
    let served =
        Served::new(&sandbox, "bert.zmlc --api-key-file keys --cors-origin https://a.test");
    let asked =
        [("OPTIONS", "https://a.test"), ("POST", "https://a.test"), ("OPTIONS", "https://b.test")];
    assert_eq!(
        asked.map(|(method, origin)| allowed(&served, method, origin)),
        [(200, true), (401, true), (200, false)]
    );
    assert_eq!(
        allowed(&Served::new(&sandbox, "bert.zmlc"), "OPTIONS", "https://a.test"),
        (405, false)
    );
    sandbox.zmlc("serve bert.zmlc --cors-origin https://a.test/").fails(&["with no path"]);
}

#[test]
fn the_kubernetes_examples_command_starts_and_its_probes_need_no_key() {
    let (sandbox, example) = (
        with_files(),
        std::fs::read_to_string(repository("examples/kubernetes/zmlc.yaml")).unwrap(),
    );
    std::fs::create_dir(sandbox.path("models")).unwrap();
    sandbox.write("models/bert.zmlc", &FILES[1].1);
    sandbox.write("keys", "ada");
    let arguments = example.lines().find_map(|it| it.trim().strip_prefix("args: ")).unwrap();
    let arguments = serde_json::from_str::<Vec<String>>(arguments).unwrap()[1..].join(" ");
    let served = Served::new(
        &sandbox,
        &arguments.replace("/secrets/", "").replace('/', "").replace("0.0.0.0", "127.0.0.1"),
    );
    let probes = example
        .split("{ path: ")
        .skip(1)
        .map(|it| served.client.get(it.split(',').next().unwrap()).status);
    assert_eq!(
        (Vec::from_iter(probes), served.client.get("/v1/models").status),
        (vec![200; 3], 401)
    );
}
