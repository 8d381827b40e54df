//! The HTTP requests for one revision of one repository.

use std::io::Read;

use ureq::{
    Agent, RequestBuilder,
    config::RedirectAuthHeaders,
    tls::{RootCerts, TlsConfig},
};
use zmlc_shape::Escaped;

use super::{Settings, watchdog::Watchdog};
use crate::error::{Fault, fault};

const MAX_REDIRECTS: usize = 10;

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

pub(super) enum Failure {
    /// No answer, or a passing failure: the cache may stand in.
    Unreachable(String),
    Refused(Fault),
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
            .user_agent(concat!("zmlc/", env!("CARGO_PKG_VERSION")));
        let revision = encode(revision).replace('/', "%2F");
        Client { agent: config.build().into(), settings, id: id.into(), revision }
    }

    pub fn ask(&self, name: &str) -> Result<Answer, Failure> {
        let endpoint = &self.settings.endpoint;
        let unreachable =
            |why: String| Failure::Unreachable(format!("cannot reach {endpoint} ({why})"));
        let mut url = self.url(name);
        for _ in 0..MAX_REDIRECTS {
            let request = self.authorize(self.agent.head(&url)).config().max_redirects(0);
            let response = request.timeout_global(Some(self.settings.timeout)).build().call();
            let response = response.map_err(|error| unreachable(error.to_string()))?;
            let header = |name| response.headers().get(name)?.to_str().ok();
            let (status, code) = (response.status().as_u16(), header("x-error-code"));
            let commit = header("x-repo-commit").and_then(plain);
            let refusal = match (status, code, header("location")) {
                // Renamed repositories and small files redirect within the hub.
                (300..=399, _, Some(path)) if path.starts_with('/') => {
                    let host: Vec<_> = endpoint.split('/').take(3).collect();
                    url = format!("{}{path}", host.join("/"));
                    continue;
                }
                (200..=399, ..) => {
                    match header("x-linked-etag").or(header("etag")).and_then(plain) {
                        Some(etag) if commit.is_some() => {
                            let length = header("content-length").filter(|_| status == 200);
                            let size =
                                header("x-linked-size").or(length).and_then(|n| n.parse().ok());
                            return Ok(Answer { commit, etag: Some(etag), size });
                        }
                        _ => return Err(unreachable("the answer is not a model hub's".into())),
                    }
                }
                (_, Some("RevisionNotFound"), _) => fault!("the repository has no such revision"),
                (_, Some("RepoNotFound"), _) => no_repository(),
                (404, ..) => return Ok(Answer { commit, etag: None, size: None }),
                (401 | 403, ..) => fault!(
                    "access is denied (HTTP {status}): the repository may be gated, private or missing\n  help: accept its terms at {endpoint}/{} and set HF_TOKEN to a token that can read it",
                    self.id
                ),
                (429 | 500.., ..) => return Err(unreachable(format!("HTTP {status}"))),
                _ => fault!("the hub answered HTTP {status} for `{}`", Escaped(name)),
            };
            return Err(Failure::Refused(refusal));
        }
        Err(unreachable("too many redirects".into()))
    }

    /// A file's content, and its length if the server gives one.
    pub fn get(&self, name: &str) -> Result<(impl Read + use<>, Option<u64>), Fault> {
        let response = self.authorize(self.agent.get(self.url(name))).call()?;
        if response.status() != 200 {
            return Err(fault!("HTTP {}", response.status()));
        }
        let body = response.into_body();
        let length = body.content_length();
        Ok((Watchdog::new(body.into_reader(), self.settings.patience)?, length))
    }

    /// Every file's name. Mirrors often do not offer this.
    pub fn list(&self) -> Option<Vec<String>> {
        let Client { settings, id, revision, .. } = self;
        let url = format!("{}/api/models/{id}/revision/{revision}", settings.endpoint);
        let request = self.authorize(self.agent.get(url)).config();
        let mut response = request.timeout_global(Some(settings.timeout)).build().call().ok()?;
        let json: serde_json::Value =
            serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).ok()?;
        let names = json["siblings"].as_array()?.iter().filter_map(|f| f["rfilename"].as_str());
        Some(names.filter(|name| !name.contains('/')).map(String::from).collect())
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

pub(super) fn no_repository() -> Fault {
    fault!("there is no such repository or revision\n  help: if it is private, set HF_TOKEN")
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
