use serde::{Deserialize, Serialize};

/// The asset `generate.json`: what a text generator needs beside its programs and its tokenizer.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GenerateSettings {
    /// How many tokens a prompt and its continuation may have together.
    pub context: usize,
    /// The tokens that end a generation. [`eos_token`](Self::eos_token) does too.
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
}
