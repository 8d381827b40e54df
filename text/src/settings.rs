use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{GenerateDefaults, ImageSettings};

/// The asset `generate.json`: what a text generator needs beside its programs and its tokenizer.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GenerateSettings {
    /// How many tokens a prompt and its continuation may have together.
    pub context: usize,
    /// The tokens that end a generation. [`eos_token`](Self::eos_token) does too, unless it [`passes_eos`](Self::passes_eos).
    pub stop_ids: Vec<u32>,
    /// A Jinja template, as transformers has them.
    pub chat_template: Option<String>,
    /// The template's variable of this name.
    #[serde(default)]
    pub bos_token: String,
    /// The template's variable of this name.
    #[serde(default)]
    pub eos_token: String,
    /// The positions in a page of the entry `generate_batch`, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page_len: Option<usize>,
    /// How the arrays of the entries' `cache` are divided. None means that all hold the keys or the values of every position.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caches: Vec<CacheGroup>,
    /// The template for conversations with tools, if it is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_template: Option<String>,
    /// The template's other variables that name tokens, such as `pad_token`.
    #[serde(default)]
    pub special_tokens: BTreeMap<String, String>,
    /// Whether `eos_token` ends a generation only if `stop_ids` has it.
    #[serde(default)]
    pub passes_eos: bool,
    /// For an encoder-decoder, the decoder's first token. The prompt then goes to the entry `encode`, and
    /// it and the new tokens each have a context of their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decoder_start: Option<u32>,
    /// For LongRoPE, the most tokens of a text that is not long. The entries then end with the input `long`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original_context: Option<usize>,
    /// Whether a text that grows past that is read again as a long one. Otherwise only its later tokens count as long.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rereads: bool,
    /// Whether new text loses the spaces before punctuation and English contractions.
    #[serde(default)]
    pub tidies_spaces: bool,
    /// What applies where a caller's options say nothing.
    #[serde(default)]
    pub defaults: GenerateDefaults,
    /// How it sees images, if it has the entries `see` and `generate_image`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<ImageSettings>,
    /// How it searches for the likeliest text, if it has the entry `generate_beams`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beams: Option<Beams>,
}

/// A search that follows several texts at once, as in transformers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Beams {
    /// How many.
    pub count: usize,
    /// A finished text's log-probability is divided by its length to this power.
    pub length_penalty: f64,
    /// Whether it ends as soon as `count` texts have.
    pub stops_early: bool,
    /// Whether it goes on while any length could give a better text, and not only the present one.
    pub is_exhaustive: bool,
}

/// Its number comes from JSON, which has no NaN.
impl Eq for Beams {}

impl Beams {
    /// One that ends when no open text is better than the finished ones.
    pub fn new(count: usize, length_penalty: f64) -> Beams {
        Beams { count, length_penalty, stops_early: false, is_exhaustive: false }
    }
}

impl GenerateSettings {
    /// Whether a text of so many tokens is long, for LongRoPE.
    pub(crate) fn is_long(&self, tokens: usize) -> bool {
        self.original_context.is_some_and(|most| tokens > most)
    }
}

/// What some layers remember of a text. The engine allocates, shares, rolls back and frees their caches by this alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CacheKind {
    /// The keys and values of every position, in pages.
    Full,
    /// Those of so many of the latest positions. Page 0 stands for any that has been left behind.
    Window(usize),
    /// One state, in a slot. Each call writes another slot than it reads, so the old state outlasts a wrong guess.
    Recurrent,
}

impl CacheKind {
    /// Its pages or slots in a cache for so many tokens, given the tokens of a page, the most sequences, and the most tokens of a call.
    pub fn units(self, tokens: usize, [page, sequences, chunk]: [usize; 3]) -> usize {
        match self {
            CacheKind::Full => tokens / page,
            // Each sequence also keeps the window at its prompt's end, for a later one to go on from.
            CacheKind::Window(window) => {
                1 + (tokens / page).min(2 * sequences * (window / page + 2) + chunk.div_ceil(page))
            }
            CacheKind::Recurrent => (tokens / page).clamp(2, 4 * sequences + 16),
        }
    }

    pub(crate) fn first_unit(self) -> usize {
        usize::from(matches!(self, CacheKind::Window(_)))
    }

    /// The most tokens of a lone sequence with so many units.
    pub(crate) fn longest(self, units: usize, [page, chunk]: [usize; 2]) -> usize {
        match (self, units.saturating_sub(self.first_unit())) {
            (CacheKind::Window(window), pages)
                if pages >= window.saturating_add(chunk) / page + 2 =>
            {
                usize::MAX
            }
            (CacheKind::Recurrent, slots) => {
                if slots >= 2 {
                    usize::MAX
                } else {
                    0
                }
            }
            (_, pages) => pages * page,
        }
    }
}

/// The layers that share one table of pages or slots.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheGroup {
    /// What they remember.
    pub kind: CacheKind,
    /// The places of their arrays among those of the input `cache`.
    pub arrays: Vec<usize>,
}

impl CacheGroup {
    /// Of these arrays.
    pub fn new(kind: CacheKind, arrays: Vec<usize>) -> CacheGroup {
        CacheGroup { kind, arrays }
    }
}
