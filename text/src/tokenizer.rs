use std::{fmt, sync::Arc};

use tokenizers::{DecoderWrapper, Model, OffsetReferential, OffsetType, PreTokenizer};
use zmlc_runtime::Artifact;

use crate::{Encoded, Error, Result};

/// Cutting a text changes fewer than this many of the tokens before the cut.
const MARGIN: usize = 128;
/// The most bytes of text that are read for each token that is wanted, beyond the first MiB.
const SPARSEST: usize = 256;

/// Turns text into tokens and back, as transformers does. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

impl Tokenizer {
    /// Reads the content of a `tokenizer.json`, without any padding or truncation that it sets.
    pub fn from_json(json: &[u8]) -> Result<Tokenizer> {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(failed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        Ok(Tokenizer(Arc::new(tokenizer)))
    }

    /// Reads an artifact's asset `tokenizer.json`.
    pub fn from_artifact(artifact: &Artifact) -> Result<Tokenizer> {
        Tokenizer::from_json(&artifact.asset("tokenizer.json")?)
    }

    /// One that cuts a text at `max_length` tokens, which counts the special ones.
    pub(crate) fn truncating(self, max_length: usize) -> Result<Tokenizer> {
        if self.encode("")?.len() >= max_length {
            return Err(Error::Tokenizer(format!(
                "its special tokens alone fill the maximum length of {max_length}"
            )));
        }
        let mut tokenizer = Arc::unwrap_or_clone(self.0);
        let truncation = tokenizers::TruncationParams { max_length, ..Default::default() };
        tokenizer.with_truncation(Some(truncation)).map_err(failed)?;
        Ok(Tokenizer(Arc::new(tokenizer)))
    }

    /// The tokens of `text`, with any that the model expects around it. A special token that the text spells is that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// One text or two, for a tokenizer that is [`truncating`](Self::truncating) at `max_length`.
    pub(crate) fn encode_parts(
        &self,
        first: &str,
        second: Option<&str>,
        max_length: usize,
    ) -> Result<Encoded> {
        let start = |text| self.enough(text, None, max_length);
        let encoding = match second {
            Some(second) => self.0.encode((start(first)?, start(second)?), true),
            None => self.0.encode(start(first)?, true),
        };
        let encoding = encoding.map_err(failed)?;
        let spans = encoding.get_offsets().iter().zip(encoding.get_special_tokens_mask());
        Ok(Encoded {
            ids: encoding.get_ids().to_vec(),
            first: encoding.get_type_ids().iter().take_while(|&&kind| kind == 0).count(),
            spans: spans
                .map(|(&(start, end), &added)| (added == 0).then_some(start..end))
                .collect(),
            is_cut: !encoding.get_overflowing().is_empty(),
        })
    }

    /// Like [`encode`](Self::encode), with nothing around it.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_marked(text, None)
    }

    /// [`encode_bare`](Self::encode_bare) of a text in which `mark` keeps special tokens from being found, and is then dropped.
    pub(crate) fn encode_marked(&self, text: &str, mark: Option<char>) -> Result<Vec<u32>> {
        let (added, model) = (self.0.get_added_vocabulary(), self.0.get_model());
        let mut parts = added.extract_and_normalize(self.0.get_normalizer(), text);
        if let Some(mark) = mark {
            let unmark = |part: &mut tokenizers::NormalizedString| {
                part.filter(|it| it != mark);
                Ok(())
            };
            parts.normalize(unmark).map_err(failed)?;
        }
        if let Some(splitter) = self.0.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut parts).map_err(failed)?;
        }
        let mut ids = Vec::new();
        for (word, _, found) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(found) = found {
                ids.extend(found.iter().map(|token| token.id));
                continue;
            }
            for token in model.tokenize(word).map_err(failed)? {
                // Some vocabularies can reach a special token from its letters.
                if mark.is_some()
                    && added.is_special_token(&token.value)
                    && word.contains(&token.value)
                {
                    for letter in token.value.chars() {
                        let tokens = model.tokenize(letter.encode_utf8(&mut [0; 4]));
                        ids.extend(tokens.map_err(failed)?.iter().map(|token| token.id));
                    }
                } else {
                    ids.push(token.id);
                }
            }
        }
        Ok(ids)
    }

    /// A start of `text` that begins with the same `limit + 1` tokens, or all of it if it is not much longer.
    /// The work is in proportion to `limit`, and not to the text.
    pub(crate) fn enough<'a>(
        &self,
        text: &'a str,
        mark: Option<char>,
        limit: usize,
    ) -> Result<&'a str> {
        let (wanted, most) =
            (limit.saturating_add(MARGIN), limit.saturating_mul(SPARSEST).saturating_add(1 << 20));
        let mut len = wanted.saturating_mul(8);
        while len < text.len() {
            let start = &text[..text.floor_char_boundary(len)];
            if self.encode_marked(start, mark)?.len() > wanted {
                return Ok(start);
            } else if len >= most {
                return Err(Error::Invalid(format!(
                    "the text is too long: its first {most} bytes hold hardly any tokens"
                )));
            }
            len = len.saturating_mul(2).min(most);
        }
        Ok(text)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.decode_with(ids, false)
    }

    pub(crate) fn decode_with(&self, ids: &[u32], special: bool) -> Result<String> {
        self.0.decode(ids, !special).map_err(failed)
    }

    /// The id of a token, as the vocabulary spells it.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    /// Whether a token controls the model, and is no part of a text.
    pub fn is_special(&self, id: u32) -> bool {
        self.added(id).is_some_and(|token| token.special)
    }

    /// What a token adds to a text, which may be a part of a character; for a special one, its name.
    pub fn bytes_of(&self, id: u32) -> Option<Vec<u8>> {
        if let Some(token) = self.added(id) {
            return Some(token.content.clone().into_bytes());
        }
        let token = self.0.get_model().id_to_token(id)?;
        if self.0.get_decoder().is_some_and(is_byte_level) {
            return token.chars().map(byte_of).collect();
        }
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        Some(match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace('▁', " ").into_bytes(),
        })
    }

    fn added(&self, id: u32) -> Option<&tokenizers::AddedToken> {
        self.0.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    pub(crate) fn special_names(&self) -> impl Iterator<Item = &str> {
        let added = self.0.get_added_vocabulary().get_added_tokens_decoder().values();
        added.filter(|token| token.special && !token.content.is_empty()).map(|it| &*it.content)
    }
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(all) => all.get_decoders().iter().any(is_byte_level),
        one => matches!(one, DecoderWrapper::ByteLevel(_)),
    }
}

/// A byte-level vocabulary spells a printable byte as itself, and the others in turn from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    let mut unprintable = (0..=32).chain(127..=160).chain([173]);
    u8::try_from(letter).ok().or_else(|| unprintable.nth(letter as usize - 256))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
