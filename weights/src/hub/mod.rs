//! Repositories on the Hugging Face Hub, kept in the cache that its own libraries use.
//!
//! Content lies in `blobs/ETAG`, `snapshots/COMMIT/NAME` links to it, `refs/REVISION` holds a
//! commit, `.no_exist/COMMIT/NAME` records that a commit lacks a file, and `trees/COMMIT.json` may list its files.

mod client;
mod download;
mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use zmlc_shape::Escaped;

pub(crate) use self::settings::Settings;
use self::{client::Client, download::Download, retry::Failure};
use crate::{
    error::{Fault, fault},
    file, folder,
};

/// Nearly every repository has one of these, and any of them reveals the commit.
const PROBES: [&str; 3] = ["config.json", "README.md", ".gitattributes"];

/// One commit of a repository, so that files from two versions of a model are never mixed.
pub(crate) struct Repo {
    client: Client,
    id: String,
    folder: PathBuf,
    pub commit: String,
    /// Why only the cache is in use.
    offline: Option<String>,
    /// Whether the hub has turned down the token, or the lack of one.
    is_denied: bool,
    /// Whether the commit was named and found in the cache, so that the hub may not be there at all.
    is_pinned: bool,
    /// The commit's files, for when the hub does not answer for each.
    listing: OnceLock<Option<Vec<String>>>,
}

impl Repo {
    /// `address` is `org/name[@revision]`.
    pub fn open(address: &str, settings: Settings) -> Result<Repo, Fault> {
        let (id, revision) = parse(address)
            .ok_or_else(|| fault!("a hub address is hf://org/name or hf://org/name@revision"))?;
        let folder = settings.cache.join(folder_name(id));
        let reference = folder.join("refs").join(revision);
        let offline = settings.offline.then(|| "HF_HUB_OFFLINE is set".to_owned());
        let client = Client::new(settings, id, revision);
        let is_commit = revision.len() == 40 && revision.bytes().all(|b| b.is_ascii_hexdigit());
        let known = match is_commit {
            true => folder.join("snapshots").join(revision).is_dir().then(|| revision.to_owned()),
            false => fs::read_to_string(&reference).ok().and_then(|text| client::plain(&text)),
        };
        let resolved = match (offline, &known) {
            (Some(why), _) => Err(Failure::Unreachable(why)),
            (None, Some(commit)) if is_commit => Ok(commit.clone()),
            (None, _) => resolve(&client, known.is_none()),
        };
        let is_pinned = is_commit && known.is_some();
        let is_denied = matches!(resolved, Err(Failure::Denied(_)));
        let (commit, offline) = match resolved {
            Ok(commit) => {
                if !is_commit && known.as_ref() != Some(&commit) {
                    write(&reference, |out| out.write_all(commit.as_bytes()))?;
                }
                (commit, None)
            }
            Err(Failure::Unreachable(why) | Failure::Passing(why, _)) => {
                (known.ok_or_else(|| fault!("it is not in the cache, and {why}"))?, Some(why))
            }
            Err(Failure::Denied(why)) => (known.ok_or_else(|| Fault(why.clone()))?, Some(why)),
            Err(Failure::Refused(fault)) => return Err(fault),
        };
        Ok(Repo {
            client,
            id: id.into(),
            folder,
            commit,
            offline,
            is_denied,
            is_pinned,
            listing: OnceLock::new(),
        })
    }

    /// Why only the cache is in use, if it is.
    pub fn offline(&self) -> Option<&str> {
        self.offline.as_deref()
    }

    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.path("snapshots", name)).filter(|path| path.is_file())
    }

    /// The repository's files, or failing that the cached ones at its top.
    pub fn names(&self) -> Vec<String> {
        let listed = if self.offline.is_some() { None } else { self.client.list(None) };
        listed.or_else(|| folder::names(&self.path("snapshots", "")).ok()).unwrap_or_default()
    }

    /// Whether it has a file that few repositories have. Without the hub, that takes a sign of it in the cache.
    pub fn has(&self, name: &str) -> Result<bool, Fault> {
        match self.file(name) {
            Err(_) if self.offline.is_some() || self.is_pinned => {
                Ok(self.is_listed(name, false) == Some(true))
            }
            found => Ok(found?.is_some()),
        }
    }

    fn is_listed(&self, name: &str, is_denied: bool) -> Option<bool> {
        let stored = || {
            let path = self.folder.join("trees").join(format!("{}.json", self.commit));
            let tree: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
            Some(tree["files"].as_object()?.keys().cloned().collect())
        };
        // A gated repository lists its files to anyone.
        let public = || is_denied.then(|| self.client.list(Some(&self.commit)))?;
        let names = self.listing.get_or_init(|| stored().or_else(public)).as_ref()?;
        Some(names.iter().any(|it| it == name))
    }

    /// Whether a file that is not in the cache is not in the commit either.
    fn lacks(&self, name: &str, is_denied: bool) -> bool {
        // Only a download of the whole repository leaves no record of any absent file.
        let is_whole = || is_denied && !self.path(".no_exist", "").is_dir();
        self.path(".no_exist", name).is_file()
            || self.is_listed(name, is_denied).map_or_else(is_whole, |is_listed| !is_listed)
    }

    /// `name` has passed [`folder::inside`].
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Fault> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        let absent = self.path(".no_exist", name);
        let answer = match &self.offline {
            Some(why) if self.is_denied => Err(Failure::Denied(why.clone())),
            Some(why) => Err(Failure::Unreachable(why.clone())),
            None => self.client.ask(name, !absent.is_file()),
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(Failure::Refused(fault)) => return Err(fault),
            Err(why) if self.lacks(name, matches!(why, Failure::Denied(_))) => return Ok(None),
            Err(Failure::Unreachable(why) | Failure::Passing(why, _) | Failure::Denied(why)) => {
                return Err(fault!("`{}` is not in the cache, and {why}", Escaped(name)));
            }
        };
        if answer.commit.is_some_and(|commit| commit != self.commit) {
            return Err(fault!(
                "the repository changed while it was being read\n  help: try again"
            ));
        }
        let Some(etag) = answer.etag else {
            // This only helps later offline runs, so a read-only cache is no reason to fail.
            _ = write(&absent, |_| Ok(()));
            return Ok(None);
        };
        let blob = self.folder.join("blobs").join(&etag);
        let download = Download { client: &self.client, name, etag: &etag, size: answer.size };
        if !download.is_in(&blob) {
            tracing::info!("downloading {} from {}", Escaped(name), self.id);
            let locks = self.folder.with_file_name(".locks").join(folder_name(&self.id));
            download.run(&blob, &locks.join(format!("{etag}.lock"))).map_err(|Fault(why)| {
                fault!("the download of `{}` did not finish: {why}", Escaped(name))
            })?;
        }
        let path = self.path("snapshots", name);
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        link(&target, &path).map_err(|error| unwritable(&path, error))?;
        Ok(Some(path))
    }

    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(kind).join(&self.commit).join(name)
    }
}

// Written out so that the token is never printed.
impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Repo").field("id", &self.id).field("commit", &self.commit).finish()
    }
}

fn folder_name(id: &str) -> String {
    format!("models--{}", id.replace('/', "--"))
}

fn parse(address: &str) -> Option<(&str, &str)> {
    let (id, revision) = address.split_once('@').unwrap_or((address, "main"));
    let id = id.trim_end_matches('/');
    let word = |part: &str| {
        !matches!(part, "" | "." | "..")
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
    };
    let (org, name) = id.split_once('/')?;
    (word(org) && word(name) && revision.split('/').all(word)).then_some((id, revision))
}

fn resolve(client: &Client, patient: bool) -> Result<String, Failure> {
    for name in PROBES {
        if let Some(commit) = client.ask(name, patient)?.commit {
            return Ok(commit);
        }
    }
    Err(client.no_repository())
}

fn write(
    path: &Path,
    fill: impl FnOnce(&mut dyn io::Write) -> io::Result<()>,
) -> Result<(), Fault> {
    create_parent(path).and_then(|()| file::replace(path, fill)).map_err(|e| unwritable(path, e))
}

fn link(target: &str, path: &Path) -> io::Result<()> {
    create_parent(path)?;
    if path.is_symlink() && !path.exists() {
        fs::remove_file(path)?;
    }
    // Another process may have made the same link meanwhile.
    std::os::unix::fs::symlink(target, path)
        .or_else(|e| if path.is_file() { Ok(()) } else { Err(e) })
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn unwritable(path: &Path, error: io::Error) -> Fault {
    fault!("cannot write {}: {error}", Escaped(&path.to_string_lossy()))
}
