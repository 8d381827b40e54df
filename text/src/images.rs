//! Images in a conversation, and where their tokens stand in its prompt.

use std::{fmt, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result, Tokenizer};

/// How a language model sees images. Each is cut into tiles of square cells, which its entry `see` turns into the features of some tokens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageSettings {
    /// The token that stands in each of those places.
    pub token: u32,
    /// What the chat template writes for an image, unless it is that token.
    pub marker: Option<String>,
    /// The text before and after the tokens of an image's last tile.
    pub around: [String; 2],
    /// Whether the template takes every message's content as a list of parts, with or without an image.
    pub needs_parts: bool,
    /// How an image is resized.
    pub sizing: Sizing,
    /// The filter for that, by its name in Pillow, in lower case.
    pub filter: String,
    /// The pixels along a cell's side.
    pub cell: usize,
    /// The tokens of one cell.
    pub cell_tokens: usize,
    /// The entry takes the cells in square windows with so many along a side, and those past the edge have the place -1.
    pub window: usize,
    /// The features of one token.
    pub features: usize,
    /// If the tokens of a tile see each other, the most that one has.
    pub whole: Option<usize>,
    /// Whether the tokens are rotated by their rows and columns, so that a tile takes only as many positions as its longer side has cells.
    pub has_grid: bool,
}

impl ImageSettings {
    /// With one token for each cell, a bicubic filter, and nothing around the tokens.
    pub fn new(token: u32, cell: usize, sizing: Sizing) -> ImageSettings {
        let (around, filter) = (Default::default(), "bicubic".into());
        ImageSettings {
            token,
            marker: None,
            around,
            needs_parts: false,
            sizing,
            filter,
            cell,
            cell_tokens: 1,
            window: 1,
            features: 0,
            whole: None,
            has_grid: false,
        }
    }
}

/// The size that an image gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sizing {
    /// That of one cell.
    Square,
    /// The nearest whole cells to its own, or else with a number of pixels within these.
    #[allow(missing_docs, reason = "the variant says it")]
    Area { least: usize, most: usize },
    /// The largest in its proportions that has at most so many cells.
    Budget(usize),
    /// Its longer side becomes `longest`. With a `label`, which has `{row}` and `{column}`, each cell is then a tile after that text. The last tile is all of it.
    #[allow(missing_docs, reason = "the variant says it")]
    Tiles { longest: usize, label: Option<String> },
}

/// What a [`Message`](crate::Message) can show to a model. `zmlc-media`'s `Image` is one.
pub trait Picture: Send + Sync {
    /// Its tiles, in order.
    #[doc(hidden)]
    fn tiles(&self, settings: &ImageSettings) -> Result<Vec<Tile>>;
}

/// What one call of the entry `see` takes.
pub struct Tile {
    /// The text before its tokens.
    pub label: String,
    /// Its rows and columns of cells.
    pub grid: [usize; 2],
    /// Each cell's row and column, and the pixels of each in turn.
    pub places: Vec<[i32; 2]>,
    /// See `places`.
    pub bytes: Vec<u8>,
}

/// An image of a message, with the byte of its text before which it stands.
#[derive(Clone)]
pub(crate) struct Attached(pub usize, pub Arc<dyn Picture>);

// A picture is only read.
impl std::panic::UnwindSafe for Attached {}
impl std::panic::RefUnwindSafe for Attached {}

impl PartialEq for Attached {
    fn eq(&self, other: &Attached) -> bool {
        self.0 == other.0 && Arc::ptr_eq(&self.1, &other.1)
    }
}

impl Eq for Attached {}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an image at byte {}", self.0)
    }
}

/// A tile in a prompt.
pub(crate) struct Placed {
    pub tokens: Range<usize>,
    pub tile: Tile,
    pub digest: [u8; 32],
}

/// A prompt's tokens, and the images that some of them stand for.
#[derive(Clone, Default)]
pub struct Prompt {
    /// More may be appended.
    pub ids: Vec<u32>,
    pub(crate) images: Arc<[Placed]>,
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Prompt {
        Prompt { ids, images: Arc::default() }
    }
}

impl fmt::Debug for Prompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prompt").field("ids", &self.ids).field("tiles", &self.images.len()).finish()
    }
}

impl ImageSettings {
    /// Whether a tile has the sizes that these settings give.
    pub(crate) fn fits(&self, Placed { tokens, tile, .. }: &Placed) -> bool {
        tile.bytes.len() == 3 * self.cell.pow(2) * tile.places.len()
            && tile.places.len().is_multiple_of(self.window.pow(2))
            && tokens.len() == tile.grid[0] * tile.grid[1] * self.cell_tokens
            && self.whole.is_none_or(|most| tokens.len() <= most)
    }

    /// The prompt of a rendered conversation, whose markers stand for `pictures`. `encode` gives the tokens of a text, and `context` the most that fit.
    pub(crate) fn prompt(
        &self,
        (text, pictures): (&str, &[&Attached]),
        (tokenizer, context): (&Tokenizer, usize),
        encode: impl FnOnce(&str) -> Result<Vec<u32>>,
    ) -> Result<Prompt> {
        let token =
            tokenizer.added_tokens().find(|it| it.0 == self.token).map(|it| it.1.content.as_str());
        let token = token.ok_or_else(|| {
            Error::Tokenizer(format!("it has no token {} for images", self.token))
        })?;
        let misplaced = |places: usize| {
            Error::ChatTemplate(format!(
                "the messages have {} images, but it gives places for {places}",
                pictures.len()
            ))
        };
        let parts = Vec::from_iter(text.split(self.marker.as_deref().unwrap_or(token)));
        if parts.len() != pictures.len() + 1 {
            return Err(misplaced(parts.len() - 1));
        }
        // At first each tile has one token.
        let (mut text, mut tiles, mut total) = (parts[0].to_owned(), Vec::new(), 0);
        let count = |tile: &Tile| tile.grid[0] * tile.grid[1] * self.cell_tokens;
        for (picture, after) in pictures.iter().zip(&parts[1..]) {
            for tile in picture.1.tiles(self)? {
                (text, total) = (text + &tile.label + token, total + count(&tile));
                tiles.push(tile);
            }
            if total > context {
                return Err(Error::PromptTooLong { tokens: total, context });
            }
            text = text + &self.around[1] + after;
        }
        let (short, mut ids, mut images) = (encode(&text)?, Vec::new(), Vec::new());
        let runs = Vec::from_iter(short.split(|&id| id == self.token));
        if runs.len() != tiles.len() + 1 {
            return Err(misplaced(runs.len() - 1));
        }
        ids.extend(runs[0]);
        for (tile, after) in tiles.into_iter().zip(&runs[1..]) {
            let tokens = ids.len()..ids.len() + count(&tile);
            ids.resize(tokens.end, self.token);
            ids.extend(*after);
            let digest = Sha256::new()
                .chain_update(bytemuck::cast_slice::<_, u8>(&tile.places))
                .chain_update(&tile.bytes)
                .finalize()
                .into();
            images.push(Placed { tokens, tile, digest });
        }
        Ok(Prompt { ids, images: images.into() })
    }
}
