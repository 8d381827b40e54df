//! A model's file, and the files of external data beside it.

use std::path::{Path, PathBuf};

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
            // In the hub's cache both files are links into one other folder.
            let real = |path: &Path| path.canonicalize().ok();
            let homes =
                [real(file::folder_of(model)), real(model).map(|it| file::folder_of(&it).into())];
            ensure!(
                real(&path)
                    .is_some_and(|path| homes.iter().flatten().any(|home| path.starts_with(home))),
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
