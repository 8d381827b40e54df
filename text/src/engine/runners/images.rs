//! The tokens of a prompt that stand for images.
//!
//! A tile goes through the entry `see` only when its tokens are read, so one that the cache has costs nothing.

use std::{collections::HashMap, ops::Range, sync::Arc};

use zmlc_runtime::{Array, LoadedArtifact, Signature, shape};

use super::{Key, programs::Programs};
use crate::{ImageSettings, Result, images::Placed};

pub(super) const ENTRY: &str = "generate_image";

pub(super) struct Sight {
    model: LoadedArtifact,
    pub settings: ImageSettings,
    /// The one bucket of that entry for this cache, and its tokens.
    pub program: Programs,
    pub tokens: usize,
    seen: HashMap<Key, Seen>,
}

struct Seen {
    images: Arc<[Placed]>,
    /// The features of the latest tile, by its index, with a row for each of its tokens.
    latest: Option<(usize, Vec<f32>)>,
}

/// How the next tokens of a sequence are read.
pub(super) enum Next {
    /// Up to so many as text.
    Text(usize),
    /// So many by the entry for images.
    Image(usize),
}

impl Sight {
    pub fn new(model: &LoadedArtifact, settings: &ImageSettings, bucket: &Signature) -> Sight {
        let program = Programs::new(model, ENTRY, [bucket]);
        let tokens = program.tokens().sum();
        Sight {
            model: model.clone(),
            settings: settings.clone(),
            program,
            tokens,
            seen: HashMap::new(),
        }
    }

    pub fn admit(&mut self, key: Key, images: &Arc<[Placed]>) {
        self.seen.insert(key, Seen { images: images.clone(), latest: None });
    }

    /// With `None`, all.
    pub fn release(&mut self, key: Option<Key>) {
        self.seen.retain(|&it, _| key.is_some_and(|key| key != it));
    }

    fn images(&self, key: Key) -> &[Placed] {
        self.seen.get(&key).map_or(&[], |it| &it.images)
    }

    /// For `unread` tokens from position `at`. After a tile that was read whole, text gets back to calls that start at multiples of `chunk`.
    pub fn next(&self, key: Key, at: usize, unread: usize, chunk: usize) -> Next {
        let images = self.images(key);
        let most = if images.is_empty() { unread } else { unread.min(chunk - at % chunk) };
        match images.iter().map(|it| &it.tokens).find(|it| it.end > at) {
            Some(tile) if self.settings.whole.is_some() && tile.start <= at => {
                Next::Image(tile.end - at)
            }
            Some(tile) if self.settings.whole.is_none() && tile.start < at + most => {
                Next::Image(most.min(self.tokens))
            }
            Some(tile) => Next::Text(most.min(tile.start - at)),
            None => Next::Text(most),
        }
    }

    /// What is added to a position that lies in no tile, for its rotation.
    pub fn shift(&self, key: Key, at: usize) -> i32 {
        let before =
            self.images(key).iter().filter(|it| self.settings.has_grid && it.tokens.end <= at);
        before.map(|it| it.tile.grid[0].max(it.tile.grid[1]) as i32 - it.tokens.len() as i32).sum()
    }

    /// The entry's input `image` for these positions.
    pub fn inputs(&mut self, key: Key, positions: Range<usize>) -> Result<[Array; 3]> {
        let (tokens, width, images) =
            (self.tokens, self.settings.features, self.seen[&key].images.clone());
        let (mut features, mut is_image, mut coordinates) =
            (vec![0f32; tokens * width], vec![false; tokens], vec![0; 3 * tokens]);
        for (row, at) in positions.enumerate() {
            let mut place = [at as i32 + self.shift(key, at); 3];
            if let Some((index, Placed { tokens: own, tile, .. })) =
                images.iter().enumerate().find(|it| it.1.tokens.contains(&at))
            {
                let (within, first) =
                    (at - own.start, own.start as i32 + self.shift(key, own.start));
                if self.settings.has_grid {
                    place = [0, within / tile.grid[1], within % tile.grid[1]]
                        .map(|it| first + it as i32);
                }
                features[row * width..][..width]
                    .copy_from_slice(&self.features(key, index)?[within * width..][..width]);
                is_image[row] = true;
            }
            coordinates[3 * row..][..3].copy_from_slice(&place);
        }
        Ok([
            Array::new(shape![tokens, width; f32], &features)?,
            Array::new(shape![tokens; bool], &is_image)?,
            Array::new(shape![tokens, 3; i32], &coordinates)?,
        ])
    }

    fn features(&mut self, key: Key, index: usize) -> Result<&[f32]> {
        let (&ImageSettings { cell, cell_tokens, window, features, .. }, seen) =
            (&self.settings, self.seen.get_mut(&key).expect("it was admitted"));
        if let Some(latest) = seen.latest.take_if(|it| it.0 == index) {
            return Ok(&seen.latest.insert(latest).1);
        }
        let (Placed { tokens, tile, .. }, each) = (&seen.images[index], window * window);
        let count = tile.places.len() / each;
        let inputs = (
            Array::new(shape![count, each, cell, cell, 3; u8], &tile.bytes)?,
            Array::new(shape![count, each, 2; i32], tile.places.as_flattened())?,
        );
        let (all, len) =
            (self.model.entry_point("see")?.call(inputs)?.to_vec::<f32>()?, cell_tokens * features);
        let mut ordered = vec![0.0; tokens.len() * features];
        for (&[row, column], own) in
            tile.places.iter().zip(all.chunks_exact(len)).filter(|it| it.0[0] >= 0)
        {
            ordered[(row as usize * tile.grid[1] + column as usize) * len..][..len]
                .copy_from_slice(own);
        }
        Ok(&seen.latest.insert((index, ordered)).1)
    }
}
