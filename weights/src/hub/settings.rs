//! The one place that reads the hub's environment variables.

use std::{env, fs, path::PathBuf, time::Duration};

use ureq::{Proxy, ProxyProtocol};

use crate::error::{Fault, fault};

pub(crate) struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// Whether the user has forbidden sending one.
    pub withholds_token: bool,
    pub offline: bool,
    pub proxy: Option<Proxy>,
    /// For questions about a file.
    pub timeout: Duration,
    /// How long a download may go without data.
    pub patience: Duration,
    /// The first pause before trying again.
    pub pause: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Settings, Fault> {
        let set = |name| env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| set(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| {
            let path = PathBuf::from(set(name)?);
            let expanded = path.strip_prefix("~").ok().zip(env::home_dir());
            Some(expanded.map(|(rest, home)| home.join(rest)).unwrap_or(path))
        };
        let home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let is_on = |name| {
            matches!(
                &*text(name).unwrap_or_default().to_ascii_lowercase(),
                "1" | "true" | "yes" | "on"
            )
        };
        let token = text("HF_TOKEN").or_else(|| {
            let file = path("HF_TOKEN_PATH").or_else(|| in_home("token"))?;
            Some(fs::read_to_string(file).ok()?.trim().to_owned())
        });
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let seconds = |name, default: u64| {
            Duration::from_secs(
                text(name).and_then(|text| text.parse().ok()).unwrap_or(default).clamp(1, 3600),
            )
        };
        let is_offline = is_on("HF_HUB_OFFLINE");
        let withholds_token = is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let proxy = if is_offline { None } else { proxy(&endpoint, variable)? };
        Ok(Settings {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE")
                .or_else(|| in_home("hub"))
                .ok_or_else(|| fault!("there is no folder to download to\n  help: set HF_HOME"))?,
            token: token.filter(|token| !token.is_empty() && !withholds_token),
            withholds_token,
            offline: is_offline,
            proxy,
            timeout: seconds("HF_HUB_ETAG_TIMEOUT", 20),
            patience: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60),
            pause: Duration::from_secs(1),
        })
    }
}

/// The proxy for the endpoint's scheme, and else the one for all. `variable` reads the environment.
pub(super) fn proxy(
    endpoint: &str,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, Fault> {
    let either = |name: &str| variable(&name.to_lowercase()).or_else(|| variable(name));
    let own = if endpoint.starts_with("http:") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let mut named = [own, "ALL_PROXY", "HTTP_PROXY"].into_iter();
    let Some((name, address)) = named.find_map(|name| Some((name, either(name)?))) else {
        return Ok(None);
    };
    // The address may hold a password, so no message quotes it.
    let given = Proxy::new(&address).map_err(|_| fault!("{name} is not a proxy's address"))?;
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    proxy = given.username().into_iter().fold(proxy, |proxy, it| proxy.username(it));
    proxy = given.password().into_iter().fold(proxy, |proxy, it| proxy.password(it));
    let exempt = either("NO_PROXY").unwrap_or_default();
    let proxy = exempt.split(',').fold(proxy, |proxy, host| proxy.no_proxy(host.trim())).build()?;
    match given.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
        _ if endpoint.parse().is_ok_and(|uri| proxy.is_no_proxy(&uri)) => Ok(None),
        _ => Err(fault!(
            "{name} is a SOCKS proxy, which zmlc cannot use\n  help: set {own} to an HTTP proxy"
        )),
    }
}
