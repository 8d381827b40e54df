use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ChatOptions, GenerateDefaults, Message, Result, template};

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
}

impl GenerateSettings {
    /// Whether a text of so many tokens is long, for LongRoPE.
    pub(crate) fn is_long(&self, tokens: usize) -> bool {
        self.original_context.is_some_and(|most| tokens > most)
    }

    /// The text of a conversation in the chat template, to look at. Tokenizing it would let a message spell
    /// special tokens, which [`Generator::chat_prompt`](crate::Generator::chat_prompt) does not.
    pub fn chat_text(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        options.check(messages)?;
        template::render(self, options.variables(messages))
    }
}
