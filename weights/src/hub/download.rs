//! Bringing one file's content into `blobs`, by way of a partial file that later runs go on with.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha2::Digest;
use zmlc_shape::Escaped;

use super::{client::Client, create_parent, retry::Failure, unwritable};
use crate::error::{Fault, fault};

/// The bytes from one report of progress to the next.
const REPORTED: u64 = 1 << 20;

pub(super) struct Download<'a> {
    pub client: &'a Client,
    pub name: &'a str,
    pub etag: &'a str,
    pub size: Option<u64>,
}

impl Download<'_> {
    pub fn is_in(&self, blob: &Path) -> bool {
        blob.metadata().is_ok_and(|found| self.size.is_none_or(|size| size == found.len()))
    }

    /// `lock` keeps other processes from the same partial file.
    pub fn run(mut self, blob: &Path, lock: &Path) -> Result<(), Fault> {
        let open = |path: &Path| {
            let open = || File::options().create(true).append(true).read(true).open(path);
            create_parent(path).and_then(|()| open()).map_err(|error| unwritable(path, error))
        };
        let held = open(lock)?;
        held.lock().map_err(|error| unwritable(lock, error))?;
        if self.is_in(blob) {
            return Ok(());
        }
        let path = blob.with_extension("incomplete");
        let mut partial = open(&path)?;
        let mut is_resumed = partial.metadata()?.len() > 0;
        loop {
            self.fill(&mut partial)?;
            if self.has_its_hash(&mut partial)? {
                break;
            } else if !std::mem::take(&mut is_resumed) {
                fs::remove_file(&path)?;
                return Err(fault!("what arrived does not have the hash {}", self.etag));
            }
            // What an earlier run left may be at fault.
            partial.set_len(0)?;
        }
        partial.sync_all().and_then(|()| fs::rename(&path, blob)).map_err(|e| unwritable(blob, e))
    }

    fn fill(&mut self, partial: &mut File) -> Result<(), Fault> {
        let (mut backoff, mut furthest) = (self.client.backoff(), partial.metadata()?.len());
        while let Err(failure) = self.append(partial) {
            let len = partial.metadata()?.len();
            if len > furthest {
                furthest = len;
                backoff.reset();
            }
            backoff.wait(failure).map_err(|failure| match failure {
                Failure::Unreachable(why) | Failure::Passing(why, _) | Failure::Denied(why) => {
                    Fault(why)
                }
                Failure::Refused(fault) => fault,
            })?;
        }
        Ok(())
    }

    /// One try at what `partial` lacks.
    fn append(&mut self, partial: &mut File) -> Result<(), Failure> {
        let local = |error: io::Error| Failure::Refused(error.into());
        let held = partial.metadata().map_err(local)?.len();
        if Some(held) == self.size {
            return Ok(());
        }
        let from = if self.size.is_some_and(|size| held < size) { held } else { 0 };
        let (body, mut at, length) = self.client.get(self.name, from)?;
        partial.set_len(at).map_err(local)?;
        self.size = self.size.or(length);
        if self.size.is_none() && !self.is_hash() {
            return Err(Failure::Refused(fault!("the hub gave neither its size nor its hash")));
        }
        let size = self.size.unwrap_or(u64::MAX);

        // The bar hides itself unless stderr is a terminal.
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::new(size)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(Escaped(self.name).to_string())
            .with_position(at)
            .with_finish(ProgressFinish::AndClear);
        let (mut body, mut buffer) = (bar.wrap_read(body), vec![0; 1 << 17]);
        loop {
            let count = body.read(&mut buffer).map_err(|error| self.client.broken(error.into()))?;
            at += count as u64;
            if (at - count as u64) / REPORTED != at / REPORTED {
                tracing::debug!(target: "progress", "{at} {size} {}", Escaped(self.name));
            }
            match count {
                _ if at > size => {
                    return Err(Failure::Refused(fault!("more than its {size} bytes arrived")));
                }
                0 if at == size || self.size.is_none() => return Ok(()),
                0 => return Err(Failure::Passing(format!("{at} of {size} bytes arrived"), None)),
                _ => io::Write::write_all(partial, &buffer[..count]).map_err(local)?,
            }
        }
    }

    /// A large file's ETag is its SHA-256, and a small one's is its name in Git. Any other says nothing.
    fn is_hash(&self) -> bool {
        matches!(self.etag.len(), 40 | 64) && self.etag.bytes().all(|it| it.is_ascii_hexdigit())
    }

    fn has_its_hash(&self, file: &mut File) -> io::Result<bool> {
        let header = format!("blob {}\0", file.metadata()?.len());
        let hash = match self.etag.len() {
            _ if !self.is_hash() => return Ok(true),
            40 => hex(sha1::Sha1::new_with_prefix(header), file)?,
            _ => hex(sha2::Sha256::new(), file)?,
        };
        Ok(hash.eq_ignore_ascii_case(self.etag))
    }
}

fn hex(mut hash: impl Digest, file: &mut File) -> io::Result<String> {
    let mut buffer = vec![0; 1 << 17];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
