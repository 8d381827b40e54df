//! The HTTP requests for one revision of one repository.

use std::io::Read;

use ureq::{
    Agent, RequestBuilder,
    config::RedirectAuthHeaders,
    http::Uri,
    tls::{RootCerts, TlsConfig},
};
use zmlc_shape::Escaped;

use super::{
    Settings,
    retry::{Backoff, Failure},
};
use crate::error::fault;

const MAX_REDIRECTS: usize = 10;
/// A mirror may send us on to these.
const HUB: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

pub(super) struct Client {
    agent: Agent,
    settings: Settings,
    id: String,
    revision: String,
}

/// What the hub says about a file. Both names are safe to use in paths.
pub(super) struct Answer {
    pub commit: Option<String>,
    /// `None` if there is no such file.
    pub etag: Option<String>,
    pub size: Option<u64>,
}

impl Client {
    pub fn new(settings: Settings, id: &str, revision: &str) -> Client {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(settings.proxy.clone())
            .http_status_as_error(false)
            // Large files redirect to a storage service, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(settings.timeout))
            .timeout_per_read(Some(settings.patience))
            .timeout_per_write(Some(settings.patience))
            .user_agent(concat!("zmlc/", env!("CARGO_PKG_VERSION")));
        let revision = encode(revision).replace('/', "%2F");
        Client { agent: config.build().into(), settings, id: id.into(), revision }
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.settings.pause)
    }

    /// A busy hub is asked again only if the caller is `patient`, having nothing in the cache.
    pub fn ask(&self, name: &str, patient: bool) -> Result<Answer, Failure> {
        let mut backoff = self.backoff();
        loop {
            let last = match self.ask_once(name) {
                Err(failure) if patient => backoff.wait(failure),
                Err(failure) => Err(failure),
                answer => return answer,
            };
            last.map_err(|failure| match failure {
                Failure::Denied(_) | Failure::Refused(_) => failure,
                Failure::Unreachable(why) | Failure::Passing(why, _) => {
                    Failure::Unreachable(format!("cannot reach {} ({why})", self.settings.endpoint))
                }
            })?;
        }
    }

    fn ask_once(&self, name: &str) -> Result<Answer, Failure> {
        let (endpoint, mut url) = (&self.settings.endpoint, self.url(name));
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url);
            let request =
                if origin(&url) == origin(endpoint) { self.authorize(request) } else { request };
            let request = request.config().max_redirects(0).timeout_per_read(None);
            let response = request.timeout_global(Some(self.settings.timeout)).build().call();
            let response = response.map_err(|error| Failure::Unreachable(error.to_string()))?;
            Failure::passing(&response).map_or(Ok(()), Err)?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            let (status, code) = (response.status().as_u16(), header("x-error-code"));
            let commit = header("x-repo-commit").and_then(plain);
            let is_described = commit.is_some() && header("x-linked-etag").is_some();
            let onward = header("location").and_then(|to| within_hub(&url, to));
            let refusal = match (status, code, onward) {
                // Renamed repositories and small files redirect within the hub.
                (300..=399, _, Some(next)) if !is_described => {
                    url = next;
                    continue;
                }
                (200..=399, ..) => {
                    let etag = header("x-linked-etag").or(header("etag")).and_then(plain);
                    if etag.is_none() || commit.is_none() {
                        return Err(Failure::Unreachable("the answer is not a model hub's".into()));
                    }
                    let length = header("content-length").filter(|_| status == 200);
                    let size = header("x-linked-size").or(length).and_then(|n| n.parse().ok());
                    return Ok(Answer { commit, etag, size });
                }
                (_, Some("RevisionNotFound"), _) => fault!("the repository has no such revision"),
                (_, Some("RepoNotFound"), _) => return Err(self.no_repository()),
                (404, ..) => return Ok(Answer { commit, etag: None, size: None }),
                (401 | 403, ..) => {
                    return Err(Failure::Denied(format!(
                        "access is denied (HTTP {status}): the repository may be gated, private or missing\n  help: accept its terms at {endpoint}/{} and {}",
                        self.id,
                        self.token_advice()
                    )));
                }
                _ => fault!("the hub answered HTTP {status} for `{}`", Escaped(name)),
            };
            return Err(Failure::Refused(refusal));
        }
        Err(Failure::Unreachable("too many redirects".into()))
    }

    /// A file's content from byte `from`, or from its start if the server knows no ranges. Also gives
    /// where it starts, and the file's size if that is the start and the server tells.
    pub fn get(
        &self,
        name: &str,
        from: u64,
    ) -> Result<(impl Read + use<>, u64, Option<u64>), Failure> {
        let mut request = self.authorize(self.agent.get(self.url(name)));
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|error| self.broken(error))?;
        Failure::passing(&response).map_or(Ok(()), Err)?;
        let range = response.headers().get("content-range").and_then(|it| it.to_str().ok());
        let start = match response.status().as_u16() {
            200 => 0,
            206 if range.is_some_and(|it| it.starts_with(&format!("bytes {from}-"))) => from,
            status => return Err(Failure::Refused(fault!("HTTP {status}"))),
        };
        let body = response.into_body();
        let size = body.content_length().filter(|_| start == 0);
        Ok((body.into_reader(), start, size))
    }

    /// A connection that failed during a download.
    pub fn broken(&self, error: ureq::Error) -> Failure {
        match error {
            ureq::Error::Timeout(_) => {
                let seconds = self.settings.patience.as_secs();
                Failure::Passing(format!("nothing arrived for {seconds} s"), None)
            }
            other => Failure::Passing(other.to_string(), None),
        }
    }

    /// Every file's name, in `commit` or else in the revision. Mirrors often do not offer this.
    pub fn list(&self, commit: Option<&str>) -> Option<Vec<String>> {
        let (Client { settings, id, .. }, revision) = (self, commit.unwrap_or(&self.revision));
        let url = format!("{}/api/models/{id}/revision/{revision}", settings.endpoint);
        let mut backoff = self.backoff();
        let mut response = loop {
            let request = self.authorize(self.agent.get(&url)).config();
            let response = request.timeout_global(Some(settings.timeout)).build().call().ok()?;
            let Some(failure) = Failure::passing(&response) else { break response };
            backoff.wait(failure).ok()?;
        };
        let json: serde_json::Value =
            serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).ok()?;
        let names = json["siblings"].as_array()?.iter().filter_map(|f| f["rfilename"].as_str());
        Some(names.map(String::from).collect())
    }

    /// The hub says this of a private repository too.
    pub fn no_repository(&self) -> Failure {
        let advice = self.token_advice();
        Failure::Denied(format!(
            "there is no such repository or revision\n  help: if it is private, {advice}"
        ))
    }

    fn token_advice(&self) -> &'static str {
        match self.settings.withholds_token {
            true => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps HF_TOKEN from being sent",
            false => "set HF_TOKEN to a token that can read it",
        }
    }

    fn url(&self, name: &str) -> String {
        format!("{}/{}/resolve/{}/{}", self.settings.endpoint, self.id, self.revision, encode(name))
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.settings.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

/// The scheme, the host and any port of an address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let (scheme, host) = (uri.scheme_str()?, uri.host()?.to_ascii_lowercase());
    Some(match (scheme, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) | (_, None) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    })
}

/// Where a redirect from `url` leads, unless that is outside the hub.
fn within_hub(url: &str, location: &str) -> Option<String> {
    let here = origin(url)?;
    let next = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{}:{location}", here.split(':').next()?),
        [b'/', ..] => format!("{here}{location}"),
        _ => location.to_owned(),
    };
    origin(&next).filter(|there| *there == here || HUB.contains(&there.as_str())).map(|_| next)
}

/// An ETag or a commit without its quoting, unless it would be unsafe as a file name.
pub(super) fn plain(text: &str) -> Option<String> {
    let text = text.trim().trim_start_matches("W/").trim_matches('"');
    let safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    (safe && (1..=128).contains(&text.len())).then(|| text.to_owned())
}

fn encode(path: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    path.bytes().map(encode).collect()
}
