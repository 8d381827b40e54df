use std::path::Path;

use serde_json::Value;
use zmlc_compiler::{ArtifactBuilder, Result, runtime::Bytes};
use zmlc_text::GenerateSettings;

use super::{Folder, Json, TOKENIZER, generation, tokenizer};
use crate::ModelOptions;

/// What a [`Decoder`](crate::Decoder) needs beside its weights, to go from text to tokens and back.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TextAssets {
    /// The content of a `tokenizer.json`.
    pub tokenizer: Bytes,
    /// The stop tokens, the chat template and the defaults. [`add_decoder`](crate::add_decoder) sets the sizes.
    pub settings: GenerateSettings,
}

impl TextAssets {
    /// A tokenizer, with no stop token and no chat template.
    pub fn new(tokenizer: impl Into<Bytes>) -> TextAssets {
        TextAssets { tokenizer: tokenizer.into(), settings: GenerateSettings::default() }
    }

    /// Reads them from a model folder or from `hf://org/name`, as transformers saves them.
    pub fn open(source: impl AsRef<Path>) -> Result<TextAssets> {
        TextAssets::read(&Folder::open(source)?, &ModelOptions::default())
    }

    /// Likewise, but for the settings that `options` [ignore](ModelOptions::ignore_setting).
    pub fn read(files: &Folder, options: &ModelOptions) -> Result<TextAssets> {
        TextAssets::generating(files, &generation::read(files, options)?)
    }

    pub(crate) fn generating(files: &Folder, generation: &Json) -> Result<TextAssets> {
        let mut settings = GenerateSettings::default();
        settings.defaults = generation::defaults(generation)?;
        settings.special_tokens = tokenizer::special_tokens(files)?;
        [settings.bos_token, settings.eos_token] = ["bos_token", "eos_token"]
            .map(|key| settings.special_tokens.remove(key).unwrap_or_default());
        [settings.chat_template, settings.tool_template] = templates(files)?;

        settings.stop_ids = generation.list("eos_token_id")?;
        // A template that ends its turns with the tokenizer's token needs it, though a config may not list it.
        let ends_turns = |template: &String| {
            template.contains("eos_token") || template.contains(&settings.eos_token)
        };
        settings.passes_eos =
            !settings.stop_ids.is_empty() && !settings.chat_template.iter().any(ends_turns);
        if settings.stop_ids.is_empty() {
            settings.stop_ids = files.json("config.json")?.list("eos_token_id")?;
        }
        let tokenizer = files.tokenizer()?;
        // Transformers leaves the spaces of a BPE tokenizer alone, whatever its config says.
        let is_bpe = |json: Value| json["model"].get("merges").is_some();
        settings.tidies_spaces =
            files.json("tokenizer_config.json")?.or("clean_up_tokenization_spaces", false)?
                && !serde_json::from_slice(&tokenizer).is_ok_and(is_bpe);
        Ok(TextAssets { tokenizer, settings })
    }

    pub(crate) fn add_to(&self, builder: &mut ArtifactBuilder) {
        builder
            .asset(TOKENIZER, self.tokenizer.clone())
            .asset("generate.json", serde_json::json!(self.settings).to_string());
    }
}

/// The default one, and the one for tools.
fn templates(files: &Folder) -> Result<[Option<String>; 2]> {
    if let Some(default) = files.text("chat_template.jinja")? {
        return Ok([Some(default), files.text("additional_chat_templates/tool_use.jinja")?]);
    }
    // A processor's comes first.
    let own = files.json("chat_template.json")?;
    let config = if own.value("chat_template").is_some() {
        own
    } else {
        files.json("tokenizer_config.json")?
    };
    Ok(["default", "tool_use"].map(|name| {
        let template = match config.value("chat_template")? {
            Value::Array(named) => &named.iter().find(|item| item["name"] == name)?["template"],
            Value::Object(named) => named.get(name)?,
            one => Some(one).filter(|_| name == "default")?,
        };
        template.as_str().map(String::from)
    }))
}
