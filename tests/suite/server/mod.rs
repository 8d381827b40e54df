//! `zmlc serve`, as a process of its own on loopback.

mod clients;
mod images;
mod inference;
mod isolation;
mod load;
mod openai;
mod operations;
mod reloading;
mod responses;
mod scripted;
mod strict;
mod tasks;
pub mod tools;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    process::{Child, ChildStderr, Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use serde_json::{Value as Json, json};
use zmlc::{
    LoadedArtifact,
    prelude::*,
    text::{GenerateOptions, Generator},
};

use crate::{
    models::{TOOLS_TEMPLATE, edit, with_model},
    support::*,
};

/// A generator `tiny`, whose context lasts long enough to be interrupted, an embedder `bert`, and `rows`.
static FILES: LazyLock<[(&str, Vec<u8>); 3]> = LazyLock::new(|| {
    let (tiny, bert) = (with_model("llama3"), with_model("bert"));
    edit(&tiny, "config.json", json!({"max_position_embeddings": 1 << 16}));
    tiny.write("model/chat_template.jinja", TOOLS_TEMPLATE);
    tiny.zmlc("compile model -o m.zmlc --dtype f32 --context 65536 --lengths 32 --batches 1,4")
        .succeeds();
    bert.zmlc("compile model -o m.zmlc --lengths 8 --batches 4").succeeds();
    [("tiny.zmlc", tiny.read("m.zmlc")), ("bert.zmlc", bert.read("m.zmlc")), ("rows.zmlc", rows())]
});

/// Its entry `main` gives `scaled = x * gain` with its axes swapped, and each row's `total` of `counts`.
fn rows() -> Vec<u8> {
    let bucket = |n: usize| {
        let inputs = (shape![n = n, d = 3; f32], shape![n = n, k = 2; i64], shape![; f32]);
        let function = |(x, counts, gain): (Tensor, Tensor, Tensor)| {
            ((x * gain).transpose(["d", "n"]), counts.sum("k"))
        };
        trace_fn(function, inputs)?
            .with_input_names(["x", "counts", "gain"])?
            .with_output_names(["scaled", "total"])
    };
    let negative = trace_fn(|x: Tensor| (-x, x.lt(0)), shape![2; f16]).unwrap();
    let (sandbox, buckets) = (Sandbox::new(), [1, 8].map(|n| bucket(n).unwrap()));
    let mut builder = Artifact::builder();
    builder.buckets("main", &buckets).entry("negative", &negative).batch("n");
    builder.platform(cpu()).write(sandbox.path("m.zmlc")).unwrap();
    sandbox.read("m.zmlc")
}

fn with_files() -> Sandbox {
    let sandbox = Sandbox::new();
    FILES.iter().for_each(|(name, content)| sandbox.write(name, content));
    sandbox
}

fn loaded(index: usize) -> LoadedArtifact {
    Artifact::from_bytes(FILES[index].1.clone()).unwrap().load(cpu())
}

/// What the server must give for a prompt at temperature 0 with `ignore_eos`.
fn greedy(generator: &Generator, prompt: &[u32], tokens: usize) -> String {
    let options = GenerateOptions::default().logit_bias(1, f64::NEG_INFINITY).max_tokens(tokens);
    generator.generate(prompt, &options).unwrap().map(Result::unwrap).collect()
}

fn completion(prompt: impl Into<Json>, tokens: usize) -> Json {
    json!({ "model": "tiny", "prompt": prompt.into(), "max_tokens": tokens, "temperature": 0, "ignore_eos": true })
}

fn with(mut request: Json, more: Json) -> Json {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came true");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A process that is killed when it is dropped.
struct Process(Child);

impl Process {
    fn terminate(&self) {
        self.signal(rustix::process::Signal::TERM);
    }

    fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Served {
    process: Process,
    client: Client,
    stderr: BufReader<ChildStderr>,
    log: String,
}

impl Served {
    fn new(sandbox: &Sandbox, args: &str) -> Served {
        Served::by(sandbox.zmlc(&format!("serve --port 0 {args}")))
    }

    fn by(mut command: Command) -> Served {
        let mut process = Process(command.stderr(Stdio::piped()).spawn().unwrap());
        let (mut stderr, mut log) =
            (BufReader::new(process.0.stderr.take().unwrap()), String::new());
        while !log.ends_with("\nready\n") {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "it ended:\n{log}");
        }
        let address =
            log.lines().find_map(|line| line.strip_prefix("listening on http://")).unwrap();
        Served { process, client: Client(address.parse().unwrap()), stderr, log }
    }

    /// Waits for it to end well, and gives all that it logged.
    fn ended(mut self) -> String {
        self.stderr.read_to_string(&mut self.log).unwrap();
        assert!(self.process.0.wait().unwrap().success(), "{}", self.log);
        self.log
    }
}

/// Speaks HTTP/1.0, whose responses end with their connection and are never chunked.
#[derive(Clone, Copy)]
struct Client(SocketAddr);

struct Response {
    status: u16,
    head: String,
    body: Vec<u8>,
}

impl Client {
    /// `headers` each end with a line break.
    fn send(self, line: &str, headers: &str, body: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let head = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        stream
    }

    fn get(self, path: &str) -> Response {
        Response::read(self.send(&format!("GET {path}"), "", b""))
    }

    fn post(self, path: &str, body: &impl ToString) -> Response {
        Response::read(self.send(&format!("POST {path}"), "", body.to_string().as_bytes()))
    }

    /// A streamed completion that has started.
    fn started(self, tokens: usize) -> TcpStream {
        let request = with(
            completion("the", tokens),
            json!({ "stream": true, "stream_options": { "include_usage": true } }),
        );
        let stream = self.send("POST /v1/completions", "", request.to_string().as_bytes());
        stream.peek(&mut [0]).unwrap();
        stream
    }

    /// The sum of the samples whose line starts with `name`.
    fn metric(self, name: &str) -> f64 {
        let text = String::from_utf8(self.get("/metrics").body).unwrap();
        let samples = text.lines().filter(|line| line.starts_with(name));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

impl Response {
    fn read(mut stream: TcpStream) -> Response {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let body = bytes.split_off(bytes.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8(bytes).unwrap().to_lowercase();
        Response { status: head[9..12].parse().unwrap(), head, body }
    }

    #[track_caller]
    fn json(&self) -> Json {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The chunks of a whole stream.
    #[track_caller]
    fn events(&self) -> Vec<Json> {
        let text = str::from_utf8(&self.body).unwrap();
        assert!(self.head.contains("text/event-stream"), "{text}");
        let events = text.strip_suffix("data: [DONE]\n\n").expect(text).split_terminator("\n\n");
        events
            .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }

    /// Gives the field `error`, whose message must have `cause`.
    #[track_caller]
    fn fails(&self, status: u16, cause: &str) -> Json {
        let text = String::from_utf8_lossy(&self.body);
        assert_eq!(self.status, status, "{text}");
        let error = serde_json::from_str::<Json>(&text).unwrap()["error"].take();
        assert!(
            error.get("message").unwrap_or(&error).as_str().unwrap().contains(cause),
            "{cause} is not in {text}"
        );
        error
    }
}

/// Runs `count` clients at once.
fn together<T: Send>(count: usize, client: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let client = &client;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || client(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
