//! Keys, limits, and starting and stopping.

use zmlc::server::{Server, ServerOptions};

use super::*;

#[test]
fn a_full_queue_is_a_429_until_a_client_leaves() {
    let sandbox = with_files();
    for (flags, places) in [("--parallel 1 --queue 0", 1), ("--parallel 2 --queue 1", 3)] {
        let served = Served::new(&sandbox, &format!("tiny.zmlc {flags}"));
        let (client, short) = (served.client, completion("a", 3));
        let mut streams: Vec<TcpStream> = (1..places).map(|_| client.started(60_000)).collect();
        // One that waits for its whole answer leaves as well.
        let whole =
            client.send("POST /v1/completions", "", completion("a", 60_000).to_string().as_bytes());
        eventually(|| client.metric("zmlc_requests_in_flight") == places as f64);
        let refusal = client.post("/v1/completions", &short);
        assert!(
            refusal.fails(429, "try again")["type"] == "rate_limit_error"
                && refusal.head.contains("retry-after: 1")
        );
        drop(whole);
        streams.clear();
        eventually(|| client.metric("zmlc_requests_in_flight") == 0.0);
        assert!(client.metric("zmlc_generated_tokens_total") < 60_000.0);
        client.post("/v1/completions", &short).json();
        assert_eq!(
            client.metric(r#"zmlc_requests_total{route="/v1/completions",status="429"}"#),
            1.0
        );
    }
}

#[test]
fn sigterm_lets_requests_finish_and_a_second_one_does_not() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "tiny.zmlc");
    let (stream, _idle) =
        (served.client.started(1500), TcpStream::connect(served.client.0).unwrap());
    served.process.terminate();
    assert_eq!(Response::read(stream).events().last().unwrap()["usage"]["completion_tokens"], 1500);
    assert!(!served.ended().contains("warning"));

    for (flags, is_repeated) in [("--drain-timeout 0", false), ("", true)] {
        let served = Served::new(&sandbox, &format!("tiny.zmlc {flags}"));
        let _stream = served.client.started(60_000);
        served.process.terminate();
        if is_repeated {
            eventually(|| TcpStream::connect(served.client.0).is_err());
            served.process.terminate();
        }
        assert!(served.ended().contains("some requests were cut off"));
    }
}

#[test]
fn a_key_guards_all_but_health_and_is_never_printed() {
    let (sandbox, key) = (with_files(), "sesame-123");
    sandbox.write("key", format!("\u{feff}{key}\r\n"));
    for (flags, variable) in [("", key), ("--api-key-file key", "another")] {
        let mut command = sandbox.zmlc(&format!("serve rows.zmlc --port 0 {flags}"));
        command.env("ZMLC_API_KEY", variable).env("ZMLC_LOG", "debug");
        let served = Served::by(command);
        let get = |path: &str, given: &str| {
            Response::read(served.client.send(
                &format!("GET {path}"),
                &format!("Authorization: {given}\r\n"),
                b"",
            ))
        };
        for path in ["/v1/models", "/metrics", "/v2/models/rows", "/nowhere", "/health/../metrics"]
        {
            for given in ["", "Bearer", "Bearer sesame-12", "Bearer another", key] {
                get(path, given).fails(401, "API key");
            }
        }
        assert_eq!(
            get("/v1/models", &format!("bearer {key}")).json()["data"][1]["id"],
            "rows:negative"
        );
        assert_eq!(
            ["/health", "/v2/health/ready"].map(|path| served.client.get(path).status),
            [200; 2]
        );
        served.process.terminate();
        assert!(!served.ended().contains("sesame"));
    }
    sandbox.zmlc("serve rows.zmlc --port 0").env("ZMLC_API_KEY", "").fails(&["the API key"]);
    assert!(
        !sandbox
            .zmlc(&format!("serve rows.zmlc --api-key-file {key}"))
            .fails(&["--api-key-file"])
            .err
            .contains(key)
    );
    assert!(!format!("{:?}", ServerOptions::default().api_key(key)).contains(key));
}

#[test]
fn a_bundle_serves_and_warns_of_an_open_address() {
    let sandbox = with_files();
    sandbox.zmlc("bundle tiny.zmlc -o dist").succeeds();
    // In a network of its own, an open address reaches nobody.
    let mut command = unshared(&sandbox, "n");
    command.args("env -i dist/zmlc serve dist/tiny.zmlc --strict --host 0.0.0.0".split(' '));
    let served = Served::by(command);
    served.process.terminate();
    assert!(
        served
            .ended()
            .contains("warning: 0.0.0.0:8080 is open to other machines and has no API key")
    );
}

#[test]
fn large_slow_and_idle_clients_are_cut_off() {
    let options = ServerOptions::default()
        .max_body(1000)
        .idle_timeout(Duration::from_secs(1))
        .max_connections(2);
    let mut server = Server::bind("127.0.0.1:0", options).unwrap();
    server.add("rows", &loaded(2)).unwrap();
    let (client, stopper, running) =
        (Client(server.address()), server.stopper(), std::thread::spawn(|| server.run()));
    eventually(|| client.get("/health").status == 200);
    client.post("/v2/models/rows/infer", &" ".repeat(1001)).fails(413, "up to 1000 bytes");
    let unfinished = |start: &str| {
        let mut stream = TcpStream::connect(client.0).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    let post = "POST /v1/embeddings HTTP/1.1\r\nConnection: close\r\n";
    let chunks = format!(
        "{post}Transfer-Encoding: chunked\r\n\r\n{}0\r\n\r\n",
        format!("200\r\n{:512}\r\n", "").repeat(2)
    );
    Response::read(unfinished(&chunks)).fails(413, "up to 1000 bytes");
    // The third waits for a place, and the last is left alone after its answer.
    let streams = [
        "",
        "GET /hea",
        &format!("{post}Content-Length: 9\r\n\r\n{{"),
        "GET /health HTTP/1.1\r\n\r\n",
    ]
    .map(unfinished);
    let [silent, slow, late, kept] = streams;
    for mut stream in [silent, slow] {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    Response::read(late).fails(408, "did not arrive");
    assert_eq!(Response::read(kept).status, 200);
    Response::read(client.send("POST /v1/embeddings", "Content-Encoding: gzip\r\n", b""))
        .fails(415, "compressed");
    stopper.stop();
    running.join().unwrap().unwrap();
}

#[test]
fn what_cannot_be_served_is_said_at_the_start() {
    let sandbox = with_files();
    let complex = trace_fn(|x: Tensor| x + x, shape![2; DType::Complex64]).unwrap();
    Artifact::builder()
        .entry("f", &complex)
        .platform(cpu())
        .write(sandbox.path("complex.zmlc"))
        .unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (args, cause) in [
        ("rows.zmlc complex.zmlc --port 0", "cannot serve `complex`: `arg0` is complex64"),
        ("rows.zmlc ./rows.zmlc --port 0", "an id of its own"),
        ("rows.zmlc --parallel 0", "from 1 to 4,096"),
        ("missing.zmlc", "missing.zmlc"),
        (&format!("rows.zmlc --port {}", taken.local_addr().unwrap().port()), "cannot listen"),
    ] {
        sandbox.zmlc(&format!("serve {args}")).fails(&[cause]);
    }
}
