//! The client against a small hub on the loopback interface.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use super::*;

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
        let log = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                log.lock().unwrap().push(lines[0].clone());
                let token = lines.iter().any(|line| line.ends_with("Bearer secret"));
                let (head, body) = respond(lines[0].split(' ').nth(1).unwrap(), token);
                let body = if lines[0].starts_with("HEAD") { "" } else { body };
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
            offline: false,
            proxy: None,
            timeout: Duration::from_secs(30),
            patience: Duration::from_secs(30),
        }
    }

    fn count(&self, method: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|line| line.starts_with(method)).count()
    }
}

fn respond(path: &str, token: bool) -> (String, &'static str) {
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
fn a_bad_download_leaves_nothing() {
    let hub = Hub::start();
    let repo = Repo::open("org/model", hub.settings()).unwrap();
    assert!(repo.file("dropped").unwrap_err().0.contains("did not finish"));
    assert!(repo.file("escape").is_err());
    assert_eq!(repo.cached("dropped"), None);
    assert_eq!(fs::read_dir(repo.folder.join("blobs")).unwrap().count(), 0);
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
