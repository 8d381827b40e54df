//! Turning text into tokens and back.

pub(crate) mod bounded;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use tokenizers::{
    AddedToken, DecoderWrapper, Encoding, Model, OffsetType, PreTokenizedString, PreTokenizer,
};
use zmlc_runtime::Artifact;

use self::bounded::Sparseness;
use crate::{Error, Result};

/// Turns text into tokens and back, as transformers does. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>, Arc<OnceLock<Sparseness>>);

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

impl Tokenizer {
    /// Reads the content of a `tokenizer.json`, without any padding or truncation that it sets.
    pub fn from_json(json: &[u8]) -> Result<Tokenizer> {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(failed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        Ok(Tokenizer(Arc::new(tokenizer), Arc::default()))
    }

    /// Reads an artifact's asset `tokenizer.json`.
    pub fn from_artifact(artifact: &Artifact) -> Result<Tokenizer> {
        Tokenizer::from_json(&artifact.asset("tokenizer.json")?)
    }

    /// One whose [`framed`](Self::framed) cuts a text at `max_length` tokens, which counts the special ones.
    pub(crate) fn truncating(self, max_length: usize) -> Result<Tokenizer> {
        if self.encode("")?.len() >= max_length {
            return Err(Error::Tokenizer(format!(
                "its special tokens alone fill the maximum length of {max_length}"
            )));
        }
        let mut tokenizer = Arc::unwrap_or_clone(self.0);
        let truncation = tokenizers::TruncationParams { max_length, ..Default::default() };
        tokenizer.with_truncation(Some(truncation)).map_err(failed)?;
        Ok(Tokenizer(Arc::new(tokenizer), self.1))
    }

    /// The tokens of `text`, with any that the model expects around it. A special token that the text spells is that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// Like [`encode`](Self::encode), with nothing around it.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.unframed(text, OffsetType::None)?.get_ids().to_vec())
    }

    /// The tokens of `text` in the midst of a line, where it gets no leading space. They may not spell all of it.
    pub(crate) fn encode_within_text(&self, text: &str) -> Vec<u32> {
        let encode = |text: &str| self.encode_bare(text).unwrap_or_default();
        match text {
            "" => Vec::new(),
            _ => encode(&format!("\n{text}"))
                .strip_prefix(&encode("\n")[..])
                .unwrap_or_default()
                .to_vec(),
        }
    }

    /// The tokens of `text`, before any are cut or put around them.
    pub(crate) fn unframed(&self, text: &str, offsets: OffsetType) -> Result<Encoding> {
        let mut words = self.split_words(self.split_added(text))?;
        words.tokenize(|word| self.0.get_model().tokenize(word.get())).map_err(failed)?;
        words.into_encoding(None, 0, offsets).map_err(failed)
    }

    /// One or two [`unframed`](Self::unframed) texts, with the tokens that the model expects around them.
    pub(crate) fn framed(&self, first: Encoding, mut second: Option<Encoding>) -> Result<Encoding> {
        second.iter_mut().for_each(|it| it.set_type_ids(vec![1; it.len()]));
        self.0.post_process(first, second, true).map_err(failed)
    }

    pub(crate) fn split_added(&self, text: &str) -> PreTokenizedString {
        self.0.get_added_vocabulary().extract_and_normalize(self.0.get_normalizer(), text)
    }

    pub(crate) fn split_words(&self, mut parts: PreTokenizedString) -> Result<PreTokenizedString> {
        if let Some(splitter) = self.0.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut parts).map_err(failed)?;
        }
        Ok(parts)
    }

    /// The tokens of one word, among which is no added one.
    pub(crate) fn word_tokens(&self, word: &str) -> Result<Vec<tokenizers::Token>> {
        self.0.get_model().tokenize(word).map_err(failed)
    }

    /// A token as the vocabulary spells it, unless it was added.
    pub(crate) fn spelling(&self, id: u32) -> Option<String> {
        self.0.get_model().id_to_token(id).filter(|_| self.added(id).is_none())
    }

    pub(crate) fn sparseness(&self) -> &Sparseness {
        self.1.get_or_init(|| {
            let own = 0..self.0.get_model().get_vocab_size() as u32;
            Sparseness::of(self, own.chain(self.added_tokens().map(|it| it.0)))
        })
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.decode_with(ids, false)
    }

    /// [`decode`](Self::decode), which with `special` spells the special tokens too.
    pub fn decode_with(&self, ids: &[u32], special: bool) -> Result<String> {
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

    fn added(&self, id: u32) -> Option<&AddedToken> {
        self.0.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        self.0.get_added_vocabulary().get_added_tokens_decoder().iter().map(|(&id, it)| (id, it))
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
