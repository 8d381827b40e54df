use zmlc_runtime::Artifact;

use crate::{Error, Result};

pub(crate) struct Tokenizer(tokenizers::Tokenizer);

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

impl Tokenizer {
    /// Whatever padding and truncation the file sets is replaced by `max_length`, which counts special tokens.
    pub fn load(artifact: &Artifact, max_length: Option<usize>) -> Result<Tokenizer> {
        let mut tokenizer =
            tokenizers::Tokenizer::from_bytes(artifact.asset("tokenizer.json")?).map_err(failed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        if let Some(max_length) = max_length {
            if tokenizer.encode_fast("", true).map_err(failed)?.len() >= max_length {
                return Err(Error::Tokenizer(format!(
                    "its special tokens alone fill the maximum length of {max_length}"
                )));
            }
            tokenizer
                .with_truncation(Some(tokenizers::TruncationParams {
                    max_length,
                    ..Default::default()
                }))
                .map_err(failed)?;
        }
        Ok(Tokenizer(tokenizer))
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, add_special_tokens).map_err(failed)?.get_ids().to_vec())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode(ids, true).map_err(failed)
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }
}

/// Turns tokens into text one at a time, holding back a character until all its bytes have come.
pub(crate) struct Detokenizer {
    /// Tokens already given out, which decide how the next ones begin, then the held ones.
    window: Vec<u32>,
    given: usize,
}

impl Detokenizer {
    pub fn after(prompt: &[u32]) -> Detokenizer {
        let window = prompt[prompt.len().saturating_sub(8)..].to_vec();
        Detokenizer { given: window.len(), window }
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String> {
        self.window.push(id);
        let text = self.held(tokenizer)?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.given);
        self.given = self.window.len();
        Ok(text)
    }

    /// The text that has not been given out. Bytes that form no character show as U+FFFD.
    pub fn held(&self, tokenizer: &Tokenizer) -> Result<String> {
        let (given, held) = self.window.split_at(self.given);
        match tokenizer.decode(&self.window)?.strip_prefix(&tokenizer.decode(given)?) {
            Some(rest) => Ok(rest.to_owned()),
            // A stray byte can turn the bytes before it into replacement characters.
            None => tokenizer.decode(held),
        }
    }
}
