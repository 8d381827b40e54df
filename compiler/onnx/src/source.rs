//! A model's file, and the files of external data beside it.

use std::{
    io,
    path::{Path, PathBuf},
};

use zmlc_runtime::{
    Bytes,
    shapes::Escaped,
    weights::{
        ModelFiles,
        internal::{
            explain_wrapping,
            file::{self, Mapping},
        },
    },
};

use crate::{
    fault::{Result, ensure, fault, refuse},
    proto::{self, MAX_FIELDS},
};

/// The most that protobuf allows in one message.
const MAX_BYTES: usize = i32::MAX as usize;

/// The most links in a row, as Linux has it.
const MAX_LINKS: usize = 40;

/// What `huggingface_hub` puts in the store that a cache's repositories share.
const SHARED_STORE_MARKER: &str = ".huggingface-shared-blobs";

/// The content of a file.
#[derive(Clone)]
pub(crate) struct Content {
    pub bytes: Bytes,
    pub mapping: Option<Mapping>,
}

impl Content {
    fn open(path: &Path) -> Result<Content> {
        let (bytes, mapping) = file::map_releasable(path)
            .map_err(|error| fault!("cannot open {}: {error}", Escaped(&path.to_string_lossy())))?;
        Ok(Content { bytes, mapping })
    }
}

/// Where a model's external data may lie.
pub(crate) enum Folder {
    Nowhere,
    /// With the model's own file.
    Local(ModelFiles, PathBuf),
    /// With the start of the names in the model's folder of the repository.
    Hub(ModelFiles, String),
}

pub(crate) fn open(source: &Path) -> Result<(Content, Folder)> {
    let Some((files, name)) = ModelFiles::with_file(source)? else {
        let content = Content::open(source)?;
        return Ok((
            content,
            Folder::Local(ModelFiles::open(file::folder_of(source))?, source.into()),
        ));
    };
    let path = files.file(&name)?.ok_or_else(|| fault!("the repository has no such file"))?;
    let prefix = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
    Ok((Content::open(&path)?, Folder::Hub(files, prefix.into())))
}

impl Folder {
    pub fn data(&self, location: &str) -> Result<Content> {
        let name = Escaped(location);
        let path = match self {
            Folder::Nowhere => {
                refuse!("its data is in `{name}`, and the model was not given as a file")
            }
            Folder::Hub(files, prefix) if !location.starts_with('/') => {
                files.file(&format!("{prefix}{location}"))?
            }
            Folder::Hub(files, _) | Folder::Local(files, _) => files.file(location)?,
        };
        let path = path.ok_or_else(|| {
            fault!("its data file `{name}` is missing\n  help: keep that file beside the model, under that name")
        })?;
        if let Folder::Local(_, model) = self {
            ensure!(
                belongs_to(&path, model).unwrap_or(false),
                "its data file `{name}` is a link that leaves the model's folder"
            );
        }
        let content = Content::open(&path)?;
        ensure!(
            !content.bytes.starts_with(b"version https://git-lfs"),
            "its data file `{name}` is a Git LFS pointer\n  help: run `git lfs pull`"
        );
        Ok(content)
    }
}

/// Whether links leave `data` in the model's folder, beside the file that the model links to, or among the files of its repository.
///
/// In the hub's cache, a snapshot's files are links into the repository's `blobs`. Those may be links again, into a store that
/// all repositories share, where neighbours have nothing to do with each other.
fn belongs_to(data: &Path, model: &Path) -> io::Result<bool> {
    let (of_data, of_model) = (folders_on_the_way(data)?, folders_on_the_way(model)?);
    let ([.., real], [own, ..], [.., linked]) = (&of_data[..], &of_model[..], &of_model[..]) else {
        return Ok(false);
    };
    let store = real.parent().filter(|store| store.join(SHARED_STORE_MARKER).is_file());
    let Some(store) = store.filter(|_| !real.starts_with(own)) else {
        return Ok(real.starts_with(own) || real.starts_with(linked));
    };
    let is_repositorys =
        |folder: &PathBuf| folder.ends_with("blobs") && folder.ancestors().nth(2) == store.parent();
    Ok(of_model.iter().any(|folder| is_repositorys(folder) && of_data.contains(folder)))
}

/// The real folder of a file that exists, and of each file that it leads to as a link.
fn folders_on_the_way(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut path, mut folders) = (path.to_owned(), Vec::new());
    while folders.len() < MAX_LINKS {
        let folder = file::folder_of(&path).canonicalize()?;
        folders.push(folder.clone());
        if !path.is_symlink() {
            return Ok(folders);
        }
        path = folder.join(path.read_link()?);
    }
    Err(io::Error::other("too many links"))
}

/// Whether the content starts as every writer starts a model: with a small IR version, then another field.
pub(crate) fn recognizes(content: &[u8]) -> bool {
    matches!(content, [0x08, 1..=0x3f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..])
}

pub(crate) fn decode(content: &Bytes) -> Result<proto::Model> {
    if let Some(reason) = explain_wrapping(content, "the model") {
        refuse!("{reason}");
    }
    ensure!(
        content.get(4..8) != Some(b"ORTM"),
        "it is in ONNX Runtime's own `.ort` format\n  help: give the `.onnx` file that it was made from"
    );
    ensure!(
        content.len() <= MAX_BYTES,
        "it is larger than the 2 GiB that the format allows\n  help: save it with external data"
    );
    let model: proto::Model = match proto::decode(content.clone()) {
        Ok(model) => {
            model.ok_or_else(|| fault!("it has more than {MAX_FIELDS} protobuf fields"))?
        }
        Err(_) if !recognizes(content) => refuse!("it is not an ONNX model"),
        Err(error) => match error.to_string() {
            text if text.contains("recursion limit") => refuse!("its graphs are nested too deeply"),
            text if text.contains("underflow") => {
                refuse!(
                    "it is truncated: it ends after {} bytes, in the middle of a field",
                    content.len()
                )
            }
            text => refuse!("it is truncated or damaged: {text}"),
        },
    };
    // Both come near the end of a file, which can be cut between two fields.
    let missing = if model.graph.is_none() { "graph" } else { "opset" };
    ensure!(
        model.graph.is_some() && !model.opsets.is_empty(),
        "it has no {missing}, so it is truncated or is not an ONNX model"
    );
    Ok(model)
}
