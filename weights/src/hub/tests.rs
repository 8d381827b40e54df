//! The client against a small hub on the loopback interface.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use super::*;

/// The SHA-256 of `hello`, and its name in Git.
const HASHES: [&str; 2] = [
    "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824",
    "b6fc4c620b67d95f953a5c1c1230aaab5db5a1b0",
];

struct Hub {
    endpoint: String,
    cache: tempfile::TempDir,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start() -> Hub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (log, origin) = (requests.clone(), endpoint.clone());
        thread::spawn(move || {
            let mut silent = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let (line, mut log) = (&lines[0], log.lock().unwrap());
                let from = lines.iter().find_map(|it| {
                    it.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok()
                });
                let request = Request {
                    path: line.split(' ').nth(1).unwrap(),
                    is_get: line.starts_with("GET"),
                    token: lines.iter().any(|line| line.ends_with("Bearer secret")),
                    from,
                    earlier: log.iter().filter(|it| *it == line).count(),
                    origin: &origin,
                };
                log.push(line.clone());
                if request.is_get && request.path.ends_with("/mute") {
                    silent.push(stream);
                    continue;
                }
                let (head, body) = respond(&request);
                let body = if request.is_get { body } else { "" };
                _ = write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}");
            }
        });
        Hub { endpoint, cache: tempfile::tempdir().unwrap(), requests }
    }

    fn settings(&self) -> Settings {
        Settings {
            endpoint: self.endpoint.clone(),
            cache: self.cache.path().into(),
            token: None,
            withholds_token: false,
            offline: false,
            proxy: None,
            timeout: Duration::from_secs(30),
            patience: Duration::from_secs(30),
            pause: Duration::from_millis(1),
        }
    }

    fn count(&self, method: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|line| line.starts_with(method)).count()
    }
}

struct Request<'a> {
    path: &'a str,
    is_get: bool,
    token: bool,
    /// Where its range starts.
    from: Option<usize>,
    /// How often it has come before.
    earlier: usize,
    origin: &'a str,
}

fn respond(
    &Request { path, is_get, token, from, earlier, origin }: &Request<'_>,
) -> (String, &'static str) {
    let empty = |head: &str| (format!("{head}\r\ncontent-length: 0"), "");
    let file = |etag: &str, body| {
        (format!("200 OK\r\nx-repo-commit: c0\r\netag: \"{etag}\"\r\ncontent-length: 5"), body)
    };
    match path.strip_prefix("/org/").unwrap().split_once("/resolve/").unwrap() {
        ("gated", _) if !token => empty("401 No\r\nx-error-code: GatedRepo"),
        ("forbidden", _) => empty("403 No"),
        ("unknown", _) => empty("401 No\r\nx-error-code: RepoNotFound"),
        ("unmirrored", _) => empty("404 No"),
        ("renamed", rest) => empty(&format!("307 Moved\r\nlocation: /org/model/resolve/{rest}")),
        ("moved", rest) => {
            empty(&format!("301 Moved\r\nlocation: {origin}/org/gated/resolve/{rest}"))
        }
        ("busy", _) if earlier < 3 => {
            empty(["429 Wait\r\nretry-after: 0", "503 No", "500 No"][earlier])
        }
        ("down", _) => empty("502 No"),
        ("limited", _) => empty("429 Wait\r\nratelimit: \"resolvers\";r=0;t=86400"),
        // One byte at a time.
        (_, "main/trickle") if is_get => {
            let from = from.unwrap_or(0);
            let head = format!(
                "206 Part\r\ncontent-range: bytes {from}-4/5\r\ncontent-length: {}",
                5 - from
            );
            (head, &"hello"[from..=from])
        }
        (_, "main/trickle" | "main/large") => file(HASHES[0], "hello"),
        (_, "main/small" | "main/mute") => file(HASHES[1], "hello"),
        (_, "main/large.bad") => file(HASHES[0], "jello"),
        (_, "main/small.bad") => file(HASHES[1], "jello"),
        (_, "main/config.json" | "main/sub/a%20b.json") => file("whole", "hello"),
        (_, "main/dropped") => file("dropped", "he"),
        (_, "main/escape") => file("../escape", "hello"),
        (_, rest) if rest.starts_with("main/") => empty("404 No\r\nx-repo-commit: c0"),
        _ => empty("404 No\r\nx-error-code: RevisionNotFound"),
    }
}

fn text(repo: &Repo, name: &str) -> String {
    fs::read_to_string(repo.file(name).unwrap().unwrap()).unwrap()
}

#[test]
fn content_is_downloaded_once() {
    let hub = Hub::start();
    for _ in 0..2 {
        let repo = Repo::open("org/model", hub.settings()).unwrap();
        assert_eq!([text(&repo, "config.json"), text(&repo, "sub/a b.json")], ["hello"; 2]);
        assert_eq!(repo.file("absent").unwrap(), None);
    }
    assert_eq!(hub.count("GET"), 1);
    assert!(hub.cache.path().join("models--org--model/snapshots/c0/config.json").is_symlink());
    assert_eq!(text(&Repo::open("org/renamed", hub.settings()).unwrap(), "config.json"), "hello");
}

#[test]
fn the_cache_stands_in_for_the_hub() {
    let hub = Hub::start();
    let online = Repo::open("org/model", hub.settings()).unwrap();
    text(&online, "config.json");
    online.file("absent").unwrap();
    let asked = hub.count("");
    // This listener never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let unreachable = Settings { endpoint, timeout: Duration::from_millis(50), ..hub.settings() };
    let offline = || Settings { offline: true, ..hub.settings() };
    for (settings, why) in [(offline(), "HF_HUB_OFFLINE"), (unreachable, "cannot reach")] {
        let repo = Repo::open("org/model", settings).unwrap();
        assert_eq!(text(&repo, "config.json"), "hello");
        assert_eq!(repo.file("absent").unwrap(), None);
        assert!(repo.file("other").unwrap_err().0.contains(why));
    }
    assert!(Repo::open("org/other", offline()).unwrap_err().0.contains("not in the cache"));
    assert_eq!(hub.count(""), asked);
}

#[test]
fn a_bad_download_never_enters_the_cache() {
    let hub = Hub::start();
    let settings = Settings { patience: Duration::from_millis(100), ..hub.settings() };
    let repo = Repo::open("org/model", settings).unwrap();
    let causes = [
        ("dropped", "did not finish"),
        ("large.bad", "hash"),
        ("small.bad", "hash"),
        ("mute", "nothing arrived"),
        ("escape", "not a model hub"),
    ];
    for (name, cause) in causes {
        let Fault(message) = repo.file(name).unwrap_err();
        assert!(message.contains(cause) && repo.cached(name).is_none(), "{name}: {message}");
    }
    let left = folder::names(&repo.folder.join("blobs")).unwrap();
    assert!(left.iter().all(|name| name.ends_with(".incomplete")), "{left:?}");
    assert_eq!([text(&repo, "large"), text(&repo, "small")], ["hello"; 2]);
}

#[test]
fn a_download_goes_on_where_it_ended() {
    // What an earlier run left, and the requests that are needed after it.
    for (left, requests) in [("", 5), ("hel", 2), ("hello", 0), ("jel", 7), ("hello!", 5)] {
        let hub = Hub::start();
        let repo = Repo::open("org/model", hub.settings()).unwrap();
        write(&repo.folder.join(format!("blobs/{}.incomplete", HASHES[0])), |out| {
            out.write_all(left.as_bytes())
        })
        .unwrap();
        assert_eq!(
            (text(&repo, "trickle"), hub.count("GET")),
            ("hello".into(), requests),
            "{left}"
        );
        assert_eq!(folder::names(&repo.folder.join("blobs")).unwrap(), [HASHES[0]]);
    }
}

#[test]
fn a_busy_hub_is_asked_six_times() {
    let hub = Hub::start();
    assert_eq!(text(&Repo::open("org/busy", hub.settings()).unwrap(), "small"), "hello");
    for (name, status, requests) in [("down", "HTTP 502", 6), ("limited", "HTTP 429", 1)] {
        assert!(Repo::open(&format!("org/{name}"), hub.settings()).unwrap_err().0.contains(status));
        assert_eq!(hub.count(&format!("HEAD /org/{name}")), requests);
    }
}

#[test]
fn an_absolute_redirect_within_the_hub_keeps_the_token() {
    let hub = Hub::start();
    let repo = Repo::open("org/moved", Settings { token: Some("secret".into()), ..hub.settings() });
    assert_eq!(text(&repo.unwrap(), "small"), "hello");
}

#[test]
fn a_socks_proxy_hides_no_other() {
    let host = |variables: &[(&str, &str)]| {
        let variable =
            |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let proxy = settings::proxy("https://hub.test", variable).map_err(|fault| fault.0)?;
        let is_used = |it: &ureq::Proxy| !it.is_no_proxy(&"https://hub.test".parse().unwrap());
        Ok::<_, String>(
            proxy.filter(is_used).map(|it| format!("{:?}@{}", it.password(), it.host())),
        )
    };
    let socks = ("ALL_PROXY", "socks5://socks.test");
    assert_eq!(
        host(&[socks, ("HTTPS_PROXY", "http://a:b@web.test:3128")]),
        Ok(Some("Some(\"b\")@web.test".into()))
    );
    assert_eq!(host(&[socks, ("no_proxy", "localhost, hub.test")]), Ok(None));
    assert_eq!(host(&[("https_proxy", "web.test"), ("NO_PROXY", ".test")]), Ok(None));
    assert!(host(&[socks]).unwrap_err().contains("ALL_PROXY is a SOCKS proxy"));
}

#[test]
fn refusals_name_their_cause() {
    let hub = Hub::start();
    for (address, cause) in [
        ("model", "hf://org/name"),
        ("org/model/file", "hf://org/name"),
        ("org/model@../x", "hf://org/name"),
        ("org/unknown", "no such repository"),
        ("org/unmirrored", "no such repository"),
        ("org/model@v2", "no such revision"),
        ("org/gated", "set HF_TOKEN"),
        ("org/forbidden", "gated"),
    ] {
        let Fault(message) = Repo::open(address, hub.settings()).unwrap_err();
        assert!(message.contains(cause), "{address}: {message}");
    }
    Repo::open("org/gated", Settings { token: Some("secret".into()), ..hub.settings() }).unwrap();
}
