//! Sharded checkpoints: a JSON file whose `weight_map` says which file holds each tensor.

use std::{collections::BTreeMap, path::PathBuf};

use bytes::Bytes;
use serde::Deserialize;
use zmlc_shape::Escaped;

use crate::{
    Error, Format,
    error::{Fault, fault},
    file, folder,
    format::{self, Contents},
    json,
};

/// The largest real indexes are around 10 MB.
const MAX_SIZE: usize = 1 << 27;

#[derive(Deserialize)]
struct Index {
    weight_map: Option<BTreeMap<String, String>>,
}

/// Gives a shard's path from its name, or `None` if there is no such file.
pub(crate) type Locate<'a> = &'a dyn Fn(&str) -> Result<Option<PathBuf>, Error>;

pub(crate) fn recognizes(bytes: &Bytes) -> bool {
    let (head, ..) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(4096)]);
    // The length that opens a safetensors file may happen to look like a brace.
    head.trim_ascii_start().starts_with('{') && !head.bytes().take(8).any(|byte| byte == 0)
}

pub(crate) fn read(bytes: Bytes, origin: &str, locate: Locate<'_>) -> Result<Contents, Error> {
    let mut tensors = BTreeMap::new();
    for (shard, names) in shards(bytes).map_err(|fault| fault.of(origin))? {
        let refuse = |what: &str| fault!("its shard `{}` {what}", Escaped(&shard)).of(origin);
        let path = locate(&shard)?.ok_or_else(|| refuse("is missing"))?;
        let bytes = format::map(&path)?;
        if recognizes(&bytes) {
            return Err(refuse("is JSON, not weights"));
        }
        let mut held = format::read(bytes, &path)
            .map_err(|Fault(reason)| refuse(&format!("is unreadable: {reason}")))?
            .tensors;
        for name in names {
            let tensor = held.remove(&name).ok_or_else(|| {
                refuse(&format!("lacks the tensor `{}`, which is listed for it", Escaped(&name)))
            })?;
            tensors.insert(name, tensor);
        }
    }
    Ok(Contents { format: Some(Format::Index), tensors, ..Contents::default() })
}

/// The names of the tensors in each shard.
fn shards(bytes: Bytes) -> Result<BTreeMap<String, Vec<String>>, Fault> {
    if bytes.len() > MAX_SIZE {
        return Err(fault!("it is JSON of more than {MAX_SIZE} bytes, too large for an index"));
    }
    let text = file::text(&bytes)?;
    if let Some(excess) = json::excess(text.as_bytes()) {
        return Err(fault!("it is JSON with {excess}, too much for an index"));
    }
    let Index { weight_map } = serde_json::from_str(&text).map_err(|error| {
        let problem = match error.is_data() {
            true => "its `weight_map` is repeated, or has a shard that is not a file name",
            false => "its JSON is damaged",
        };
        fault!("{problem} ({})", Escaped(&error.to_string()))
    })?;
    let map = weight_map
        .ok_or_else(|| fault!("it is JSON with no `weight_map`, so not a shard index"))?;
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in map {
        let shard = folder::inside(&shard).map_err(|fault| fault.in_tensor(&name))?;
        shards.entry(shard).or_default().push(name);
    }
    Ok(shards)
}
